"""The served repositories: their clones and workflow files, and which runs an event should start in them."""
