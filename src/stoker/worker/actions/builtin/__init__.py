"""The actions that Stoker implements itself, such as checkout, cache and setup-python."""
