-- Why the service's last fetch of the repository failed, and since when its fetches have.
ALTER TABLE repositories ADD COLUMN problem TEXT NOT NULL DEFAULT '';
ALTER TABLE repositories ADD COLUMN problem_since REAL NOT NULL DEFAULT 0;
ALTER TABLE repositories ADD COLUMN default_branch TEXT NOT NULL DEFAULT '"main"';
-- The conclusion of the last earlier attempt that passed or failed, which stands while a re-run has none of its own.
ALTER TABLE runs ADD COLUMN earlier_verdict TEXT;
CREATE TRIGGER keep_earlier_verdict AFTER UPDATE OF attempt ON runs
WHEN new.attempt > old.attempt AND old.conclusion IN ('success', 'failure')
BEGIN
    UPDATE runs SET earlier_verdict = old.conclusion WHERE id = new.id;
END;
-- Counts the changes to a project's results, whichever process makes them, so that the pages know when theirs are old.
CREATE TABLE result_versions (project TEXT PRIMARY KEY, version INTEGER NOT NULL) WITHOUT ROWID;
CREATE TRIGGER count_new_results AFTER INSERT ON observations BEGIN
    INSERT INTO result_versions VALUES (new.project, 1) ON CONFLICT (project) DO UPDATE SET version = version + 1;
END;
CREATE TRIGGER count_changed_results AFTER UPDATE ON observations BEGIN
    INSERT INTO result_versions VALUES (new.project, 1) ON CONFLICT (project) DO UPDATE SET version = version + 1;
END;
CREATE TRIGGER count_removed_results AFTER DELETE ON observations BEGIN
    INSERT INTO result_versions VALUES (old.project, 1) ON CONFLICT (project) DO UPDATE SET version = version + 1;
END;
