-- The repositories to which a token is limited, as a JSON list. An empty list means all.
ALTER TABLE tokens ADD COLUMN repositories TEXT NOT NULL DEFAULT '[]';
