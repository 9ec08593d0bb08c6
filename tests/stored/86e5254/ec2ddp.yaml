version: 1
name: cats
nodes: 2
instance_type: [g5.xlarge, g4dn.xlarge]
bastion: false
ttl: 12:00:00
budget: 25
script: train.py
args: [--lr, 1e-4]
env: {WANDB_MODE: offline}
data: {data/train: "s3://bucket/train/"}
