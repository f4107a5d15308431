-- What a run is known by. Earlier runs get what their stored events say.
ALTER TABLE runs ADD COLUMN pull_title TEXT NOT NULL DEFAULT '';
ALTER TABLE runs ADD COLUMN commit_message TEXT NOT NULL DEFAULT '';
ALTER TABLE runs ADD COLUMN author TEXT NOT NULL DEFAULT '';
ALTER TABLE runs ADD COLUMN repeated_by TEXT NOT NULL DEFAULT '';
UPDATE runs SET (pull_title, commit_message, author, repeated_by) = (
    SELECT
        coalesce(json_extract(request, '$.event.payload.pull_request.title'), ''),
        substr(coalesce(json_extract(request, '$.event.payload.head_commit.message'), ''), 1, 4000),
        coalesce(
            json_extract(request, '$.event.payload.head_commit.author.name'),
            json_extract(request, '$.event.payload.pull_request.user.login'),
            ''
        ),
        coalesce(json_extract(request, '$.github.triggering_actor'), '')
    FROM (SELECT CAST(body AS TEXT) AS request FROM requests WHERE run = runs.id)
) WHERE id IN (SELECT run FROM requests WHERE json_valid(CAST(body AS TEXT)));
ALTER TABLE observations ADD COLUMN title TEXT NOT NULL DEFAULT '';
ALTER TABLE observations ADD COLUMN author TEXT NOT NULL DEFAULT '';
-- Each attempt that a later one has replaced, as it ended. `jobs` is a JSON list of the ids of the jobs that counted.
CREATE TABLE attempts (
    run INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE,
    attempt INTEGER NOT NULL,
    title TEXT NOT NULL,
    repeated_by TEXT NOT NULL,
    conclusion TEXT NOT NULL,
    reason TEXT NOT NULL,
    created_at REAL NOT NULL,
    finished_at REAL,
    jobs TEXT NOT NULL,
    PRIMARY KEY (run, attempt)
) WITHOUT ROWID;
-- Earlier attempts are worked out from their jobs: the last try of each leg, unless it had failed before the attempt.
WITH RECURSIVE earlier(run, attempt) AS (
    SELECT id, attempt - 1 FROM runs WHERE attempt > 1
    UNION ALL SELECT run, attempt - 1 FROM earlier WHERE attempt > 1
)
INSERT INTO attempts
SELECT
    earlier.run,
    earlier.attempt,
    runs.title,
    '',
    CASE
        WHEN max((jobs.conclusion = 'failure' OR timed_out) AND NOT forgiven) THEN 'failure'
        WHEN count(jobs.id) = 0 OR max(jobs.conclusion = 'cancelled') THEN 'cancelled'
        ELSE 'success'
    END,
    '',
    coalesce(min(queued_at) FILTER (WHERE jobs.attempt = earlier.attempt), runs.created_at),
    coalesce(max(jobs.finished_at) FILTER (WHERE jobs.attempt = earlier.attempt), runs.created_at),
    json_group_array(jobs.id) FILTER (WHERE jobs.id)
FROM earlier JOIN runs ON runs.id = earlier.run
LEFT JOIN jobs ON jobs.id IN (SELECT max(id) FROM jobs WHERE run = earlier.run AND attempt <= earlier.attempt GROUP BY key)
    AND (jobs.attempt = earlier.attempt OR jobs.conclusion = 'success')
GROUP BY earlier.run, earlier.attempt;
