-- When a waiting job was last expected to start.
ALTER TABLE jobs ADD COLUMN expected_start REAL;
