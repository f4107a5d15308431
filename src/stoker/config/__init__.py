"""Reads `stoker.toml`, and works out which hardware a runner label asks for."""
