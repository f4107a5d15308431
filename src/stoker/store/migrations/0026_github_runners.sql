-- The runs whose jobs ran on GitHub's own runners. `github_run` and `github_job` are GitHub's ids, or 0.
ALTER TABLE runs ADD COLUMN on_github_runners INTEGER NOT NULL DEFAULT 0;
ALTER TABLE runs ADD COLUMN github_run INTEGER NOT NULL DEFAULT 0;
ALTER TABLE runs ADD COLUMN url TEXT NOT NULL DEFAULT '';
ALTER TABLE runs ADD COLUMN pull_request INTEGER NOT NULL DEFAULT 0;
ALTER TABLE jobs ADD COLUMN github_job INTEGER NOT NULL DEFAULT 0;
CREATE INDEX runs_on_github_runners ON runs (github_run, project) WHERE on_github_runners;
-- The jobs of those runs that have ended, which an import leaves out. Like results, a row outlives its run.
CREATE TABLE own_github_jobs (
    job INTEGER PRIMARY KEY,
    project TEXT NOT NULL,
    github_run INTEGER NOT NULL,
    github_job INTEGER NOT NULL,
    name TEXT NOT NULL,
    attempt INTEGER NOT NULL,
    time REAL NOT NULL
);
CREATE INDEX own_github_jobs_by_run ON own_github_jobs (project, github_run);
-- What is still to be done on GitHub after jobs have ended there.
CREATE TABLE follow_ups (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    kind TEXT NOT NULL,
    project TEXT NOT NULL,
    subject INTEGER NOT NULL,
    queued_at REAL NOT NULL,
    tries INTEGER NOT NULL,
    due_at REAL NOT NULL,
    UNIQUE (kind, project, subject)
);
-- The jobs that a machine has failed, and that GitHub is to run again. A row stays, so that each is re-run only once.
CREATE TABLE lost_jobs (job INTEGER PRIMARY KEY REFERENCES jobs ON DELETE CASCADE, is_settled INTEGER NOT NULL);
