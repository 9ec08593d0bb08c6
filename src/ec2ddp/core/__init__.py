"""What the laptop and the hosts share. It runs on Python 3.8, and needs botocore for a bucket alone."""
