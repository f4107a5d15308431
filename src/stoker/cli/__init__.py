"""The `stoker` command. It has a package for each section of `stoker --help`, and one for terminal output."""
