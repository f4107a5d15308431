-- What the log of a failed job said, as JSON. Jobs that failed in the same way have the same signature.
CREATE TABLE failures (
    observation INTEGER PRIMARY KEY REFERENCES observations ON DELETE CASCADE,
    signature TEXT NOT NULL,
    body BLOB NOT NULL
);
CREATE INDEX failures_by_signature ON failures (signature);
