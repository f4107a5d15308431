-- The runs whose jobs ran on GitHub's own runners. `github_run` and `github_job` are GitHub's ids, or 0.
ALTER TABLE runs ADD COLUMN on_github_runners INTEGER NOT NULL DEFAULT 0;
ALTER TABLE runs ADD COLUMN github_run INTEGER NOT NULL DEFAULT 0;
ALTER TABLE runs ADD COLUMN url TEXT NOT NULL DEFAULT '';
ALTER TABLE jobs ADD COLUMN github_job INTEGER NOT NULL DEFAULT 0;
CREATE INDEX runs_on_github_runners ON runs (github_run, project) WHERE on_github_runners;
