"""Forking, finding and killing Linux processes."""
