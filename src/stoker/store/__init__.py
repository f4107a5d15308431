"""Everything that Stoker keeps in its home: records in SQLite, and logs, artifacts and caches as files."""
