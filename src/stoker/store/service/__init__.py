"""The tables that only `stoker serve` uses."""
