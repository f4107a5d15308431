"""Stored test outcomes and benchmark values, whichever CI produced them."""
