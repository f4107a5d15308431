"""A pool that is a Slurm cluster. Slurm queues and places the jobs, and each agent connects back to the engine."""
