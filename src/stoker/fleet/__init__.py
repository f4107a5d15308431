"""All pools of one engine as one fleet: their machines, the queue in front of them, and what operators do to them."""
