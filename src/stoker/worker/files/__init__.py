"""File handling for the worker: the runner's own files, glob patterns and archives."""
