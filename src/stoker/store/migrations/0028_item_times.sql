-- Items and commands are stored as digests, since a step may have put a secret in one.
CREATE TABLE item_times (
    project TEXT NOT NULL,
    scope TEXT NOT NULL,
    item TEXT NOT NULL,
    command TEXT NOT NULL,
    workflow TEXT NOT NULL,
    job TEXT NOT NULL,
    seconds REAL NOT NULL,
    time REAL NOT NULL,
    PRIMARY KEY (project, scope, item, command, workflow, job)
) WITHOUT ROWID;
-- What `stoker split` was first told of each item in a run. NULL says that its time was not known.
CREATE TABLE frozen_times (
    run INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE,
    item TEXT NOT NULL,
    seconds REAL,
    PRIMARY KEY (run, item)
) WITHOUT ROWID;
