"""Code that runs on the hosts: Python 3.8, the standard library, and nothing from the rest of ec2ddp."""
