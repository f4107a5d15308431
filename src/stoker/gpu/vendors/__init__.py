"""Reading NVIDIA and AMD GPUs: discovery, sensors, and the errors that their drivers report."""
