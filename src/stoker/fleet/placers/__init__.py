"""For each kind of pool, whether a job can start there now, and on which machine."""
