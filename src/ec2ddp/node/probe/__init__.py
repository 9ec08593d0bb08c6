"""The probe, which Python loads into each process of a job as the package `ec2ddp_probe`.

It runs in the job's Python, so it imports nothing else of ec2ddp, and nothing that is slow to load.
"""
