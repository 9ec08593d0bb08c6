import sys

from ec2ddp.bundled import TRAINERS

sys.path.insert(0, str(TRAINERS))  # as it is for a script in that folder
