"""The supervisor's side of a sandbox: whether a job gets one, and what is done for it on the host."""
