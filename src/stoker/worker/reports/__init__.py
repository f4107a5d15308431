"""Report collection: finds the test and benchmark reports that a job wrote, and sends them to the engine."""
