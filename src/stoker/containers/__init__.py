"""Docker and Podman, confined to one job: its GPUs, its names, its logins and its lifetime."""
