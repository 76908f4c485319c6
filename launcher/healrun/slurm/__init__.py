"""SLURM's commands, its allocations and the batch script."""
