"""What the trainers share. Needs Python 3.8 and PyTorch 1.13, and nothing from ec2ddp."""
