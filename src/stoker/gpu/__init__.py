"""The GPUs of this machine: discovery, leases and health."""
