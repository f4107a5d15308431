-- Whether a job had other jobs on its GPUs, and the part of their time that it is charged.
ALTER TABLE jobs ADD COLUMN shared_gpus INTEGER NOT NULL DEFAULT 0;
ALTER TABLE jobs ADD COLUMN gpu_share REAL NOT NULL DEFAULT 1;

CREATE TABLE footprints (
    job INTEGER PRIMARY KEY REFERENCES jobs ON DELETE CASCADE,
    leg TEXT NOT NULL,
    steps TEXT NOT NULL,
    passed INTEGER NOT NULL,
    was_shared INTEGER NOT NULL,
    copies INTEGER NOT NULL,
    footprint TEXT NOT NULL
);
CREATE INDEX footprints_by_leg ON footprints (leg, passed, was_shared);
