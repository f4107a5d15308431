ALTER TABLE jobs ADD COLUMN environment TEXT NOT NULL DEFAULT '';
ALTER TABLE jobs ADD COLUMN approval_deadline REAL;
ALTER TABLE jobs ADD COLUMN approved_by TEXT NOT NULL DEFAULT '';

ALTER TABLE runs ADD COLUMN origin TEXT NOT NULL DEFAULT 'hand';
ALTER TABLE runs ADD COLUMN selection TEXT NOT NULL DEFAULT '';
UPDATE runs SET origin = CASE
    WHEN (SELECT json_extract(CAST(body AS TEXT), '$.untrusted') FROM requests WHERE run = id) THEN 'fork'
    WHEN held THEN 'fork_event'
    WHEN (event = 'pull_request_target' OR event = 'workflow_run') AND EXISTS (
        SELECT 1 FROM served_runs JOIN approvals ON approvals.repository = served_runs.repository AND approvals.sha = head
        WHERE run = id
    ) THEN 'fork_event'
    ELSE 'served'
END WHERE id IN (SELECT run FROM served_runs);

ALTER TABLE members ADD COLUMN scope TEXT NOT NULL DEFAULT '';
UPDATE members SET scope = (
    SELECT CASE origin WHEN 'hand' THEN 'hand:' WHEN 'fork' THEN 'fork:' || branch ELSE '' END FROM runs WHERE runs.id = run
);

-- Results outlive their runs. Where the run is gone, a result counts as served if it is of a real commit, in a project
-- that the service knows.
ALTER TABLE observations ADD COLUMN by_hand INTEGER NOT NULL DEFAULT 0;
UPDATE observations SET by_hand = coalesce(
    (SELECT origin = 'hand' FROM runs WHERE runs.id = CAST(observations.run AS INTEGER)),
    uncommitted OR project NOT IN (SELECT name FROM repositories UNION SELECT repository FROM served_runs)
) WHERE source LIKE 'stoker:%';

-- Nothing says who saved a cache. Served runs keep a project's caches only if every run that it ever had was served.
UPDATE caches SET ref = 'hand:' || ref WHERE ref NOT LIKE 'untrusted:%' AND project NOT IN (
    SELECT project FROM run_numbers GROUP BY project
    HAVING sum(last) = (SELECT count(*) FROM served_runs WHERE repository = project)
);
