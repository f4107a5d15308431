"""Exclusive use of GPUs: which ones a job gets, the queue for them, and the locks that hold them."""
