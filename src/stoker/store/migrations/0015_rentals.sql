CREATE TABLE rentals (label TEXT PRIMARY KEY, launch TEXT NOT NULL, ended_at REAL, record BLOB NOT NULL);
CREATE INDEX rentals_by_launch ON rentals (launch);
CREATE INDEX rentals_by_end ON rentals (ended_at);
CREATE TABLE avoided_machines (machine TEXT PRIMARY KEY, reason TEXT NOT NULL, since REAL NOT NULL, until REAL NOT NULL);
