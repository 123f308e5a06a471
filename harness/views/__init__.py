"""Terminal layout, and nothing else."""
