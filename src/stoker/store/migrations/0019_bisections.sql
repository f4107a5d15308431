-- The bisection of which a run or a job was a try, or 0.
ALTER TABLE runs ADD COLUMN bisection INTEGER NOT NULL DEFAULT 0;
ALTER TABLE observations ADD COLUMN bisection INTEGER NOT NULL DEFAULT 0;

CREATE TABLE bisections (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    project TEXT NOT NULL,
    file TEXT NOT NULL,
    job TEXT NOT NULL,
    matrix TEXT NOT NULL,
    test TEXT NOT NULL,
    benchmark TEXT NOT NULL,
    good TEXT NOT NULL,
    bad TEXT NOT NULL,
    first_parent INTEGER NOT NULL,
    served INTEGER NOT NULL,
    fingerprint TEXT NOT NULL,
    owner TEXT NOT NULL,
    result TEXT NOT NULL,
    created_at REAL NOT NULL,
    updated_at REAL NOT NULL
);
CREATE INDEX bisections_by_project ON bisections (project, file);
CREATE TABLE bisection_requests (
    bisection INTEGER PRIMARY KEY REFERENCES bisections ON DELETE CASCADE,
    body BLOB NOT NULL
);
CREATE TABLE bisection_tries (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    bisection INTEGER NOT NULL REFERENCES bisections ON DELETE CASCADE,
    sha TEXT NOT NULL,
    run INTEGER NOT NULL,
    job INTEGER NOT NULL,
    pinned TEXT NOT NULL,
    place TEXT NOT NULL,
    outcome TEXT NOT NULL,
    value REAL,
    unit TEXT NOT NULL,
    higher_is_better INTEGER NOT NULL,
    reason TEXT NOT NULL,
    steps TEXT NOT NULL,
    has_failed_job INTEGER NOT NULL,
    machine_fault INTEGER NOT NULL,
    throttled INTEGER NOT NULL,
    executions INTEGER NOT NULL,
    gpu_seconds REAL NOT NULL,
    created_at REAL NOT NULL
);
CREATE INDEX tries_by_bisection ON bisection_tries (bisection);
CREATE INDEX tries_by_time ON bisection_tries (created_at);
-- A bisection's result confirms or refutes what the pages say of the project's results.
CREATE TRIGGER count_bisection_results AFTER UPDATE OF result ON bisections WHEN new.result != old.result BEGIN
    INSERT INTO result_versions VALUES (new.project, 1) ON CONFLICT (project) DO UPDATE SET version = version + 1;
END;
