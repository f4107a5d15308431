"""Records what a job ran with: its images, toolkits, actions, checkouts and Python packages."""
