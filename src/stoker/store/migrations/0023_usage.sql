-- The count and the sum of a job's utilisation samples, and the time of its last one, kept up as samples arrive.
CREATE TABLE utilisation (
    job INTEGER PRIMARY KEY REFERENCES jobs ON DELETE CASCADE,
    samples INTEGER,
    busy REAL NOT NULL,
    last_at REAL NOT NULL
);
-- SQL cannot read packed samples. `samples` is null for their jobs until `stoker usage` has added them up.
INSERT INTO utilisation SELECT DISTINCT job, NULL, 0, 0 FROM sample_blocks;
CREATE INDEX utilisation_to_add_up ON utilisation (job) WHERE samples IS NULL;
INSERT OR IGNORE INTO utilisation
SELECT job, count(busy), total(busy), coalesce(max(at), 0) FROM (
    SELECT job, json_extract(body, '$.utilisation') AS busy, json_extract(body, '$.at') AS at
    FROM sightings WHERE json_valid(body)
) GROUP BY job;

-- An imported job's labels, as a JSON list, and its seconds in the queue and on its runner. They are null for earlier
-- imports, whose runs the next import therefore reads again.
ALTER TABLE imported_runners ADD COLUMN labels TEXT;
ALTER TABLE imported_runners ADD COLUMN waited REAL;
ALTER TABLE imported_runners ADD COLUMN seconds REAL;
ALTER TABLE imported_runs ADD COLUMN has_times INTEGER NOT NULL DEFAULT 0;
ALTER TABLE imports ADD COLUMN has_times INTEGER NOT NULL DEFAULT 0;
