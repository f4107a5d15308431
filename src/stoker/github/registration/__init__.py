"""Creates a GitHub App through the manifest flow, and stores what GitHub hands over."""
