-- The digests of the items that `stoker split` gave a job.
CREATE TABLE shard_items (
    job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
    item TEXT NOT NULL,
    PRIMARY KEY (job, item)
) WITHOUT ROWID;
