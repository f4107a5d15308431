"""The commands that set up a checkout or a shell."""
