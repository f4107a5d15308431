"""What engines need to share a store and to resume after a restart."""
