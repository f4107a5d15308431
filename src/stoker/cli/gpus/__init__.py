"""The commands that show, check, quarantine and lease GPUs, or list rented ones."""
