CREATE TABLE sample_blocks (
    id INTEGER PRIMARY KEY,
    job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
    samples INTEGER NOT NULL,
    body BLOB NOT NULL
);
CREATE INDEX sample_blocks_by_job ON sample_blocks (job);
