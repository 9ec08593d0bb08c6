"""PBS and Slurm."""
