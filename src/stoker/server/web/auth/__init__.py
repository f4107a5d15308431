"""Authentication: who sent a request, what they may see and do, and signing in."""
