"""Finds the Pythons, packages and toolkits on a machine or in a container. It reads files, and runs none of them."""
