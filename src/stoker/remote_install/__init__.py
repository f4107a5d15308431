"""Installs this version of Stoker on another machine, which needs nothing but Python."""
