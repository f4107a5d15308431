-- An artifact may be one file that was uploaded without an archive. The store still keeps it inside a zip file.
ALTER TABLE artifacts ADD COLUMN is_raw INTEGER NOT NULL DEFAULT 0;
