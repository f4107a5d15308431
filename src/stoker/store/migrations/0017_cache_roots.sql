-- A key can now have one entry for each place in which jobs run, since an entry may name the folders of its job.
CREATE TABLE caches_with_roots (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    project TEXT NOT NULL,
    ref TEXT NOT NULL,
    version TEXT NOT NULL,
    key TEXT NOT NULL,
    size INTEGER NOT NULL,
    used_at REAL NOT NULL,
    saved_under TEXT NOT NULL DEFAULT '',
    named_roots TEXT,
    UNIQUE (project, ref, version, key, saved_under)
);
INSERT INTO sqlite_sequence SELECT 'caches_with_roots', seq FROM sqlite_sequence WHERE name = 'caches';
INSERT INTO caches_with_roots (id, project, ref, version, key, size, used_at)
SELECT id, project, ref, version, key, size, used_at FROM caches;
DROP TABLE caches;
ALTER TABLE caches_with_roots RENAME TO caches;
