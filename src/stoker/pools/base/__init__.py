"""The engine's side of the agents that run jobs. Every kind of pool builds on this."""
