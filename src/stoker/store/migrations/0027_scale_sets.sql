CREATE TABLE scale_set_sessions (
    label TEXT NOT NULL, url TEXT NOT NULL, set_id INTEGER NOT NULL, session_id TEXT NOT NULL, PRIMARY KEY (label, url)
) WITHOUT ROWID;
-- A row stays until GitHub has forgotten the runner, which may be after its job has been deleted.
CREATE TABLE scale_set_runners (job INTEGER PRIMARY KEY, label TEXT NOT NULL, url TEXT NOT NULL, body BLOB NOT NULL);
