# Settings for ec2ddp. Each key is a flag's name, and a flag overrides it.
version: 1

# The cluster (ec2ddp up --help)
nodes: 2
ttl: 8h      # the machines stop by themselves after this long
idle: 1h     # or when there has been no run and no login for this long
# name: default
# region: us-west-2
# instance_type: [g5.xlarge, g4dn.xlarge]   # later ones are fallbacks
# disk: 200                                 # GB
# budget: 25                                # USD
# spot: true

# The job (ec2ddp train --help)
# script: train.py
# args: [--epochs, 10]
# checkpoint: checkpoints/last.pt
# resume_args: --resume                     # added once the checkpoint exists
# restarts: 2
# env: {WANDB_MODE: offline}
# secret: [HF_TOKEN]
# setup:
#   - pip install -r requirements.txt
# data:
#   data/train: s3://my-bucket/train/

# PBS and Slurm (ec2ddp submit --help)
# scheduler: slurm
# login: me@login.example.edu
# gpus_per_node: 4
# walltime: 12:00:00
