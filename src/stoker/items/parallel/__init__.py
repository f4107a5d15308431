"""`stoker parallel`: runs one command for each item, across the GPUs that this process already holds.

    stoker parallel   `runner`: starts what `schedule` chooses, shows each result, and merges the reports
    └─ keeper         one for each try of an item: saves its output, watches its GPU, and kills what it leaves
       └─ command     in a process group of its own, with no terminal

Outside a job, the command line first leases GPUs as `stoker exec` does, and starts itself again under that lease.
"""
