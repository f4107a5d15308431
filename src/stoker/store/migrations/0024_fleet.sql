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
CREATE TABLE alerts (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    webhook TEXT NOT NULL,
    event TEXT NOT NULL,
    subject TEXT NOT NULL,
    message TEXT NOT NULL,
    path TEXT NOT NULL,
    details TEXT NOT NULL,
    mark TEXT NOT NULL,
    created_at REAL NOT NULL,
    is_open INTEGER NOT NULL,
    state TEXT NOT NULL,
    faults INTEGER NOT NULL,
    due_at REAL NOT NULL,
    problem TEXT NOT NULL
);
CREATE INDEX alerts_by_subject ON alerts (webhook, event, subject);
CREATE INDEX alerts_unsent ON alerts (webhook) WHERE state != 'sent';
