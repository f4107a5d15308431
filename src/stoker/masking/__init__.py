"""Hides secrets in text before it is shown or stored."""
