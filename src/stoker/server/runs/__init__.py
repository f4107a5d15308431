"""Starting the service's runs, and the actions that users take on them."""
