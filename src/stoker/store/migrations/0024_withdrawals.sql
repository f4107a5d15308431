CREATE TABLE withdrawals (
    pool TEXT NOT NULL,
    machine TEXT NOT NULL,
    kind TEXT NOT NULL,
    reason TEXT NOT NULL,
    user TEXT NOT NULL,
    job TEXT NOT NULL,
    at REAL NOT NULL,
    expires_at REAL,
    PRIMARY KEY (pool, machine, kind)
);
