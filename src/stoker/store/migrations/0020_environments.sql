-- What jobs ran with, as compressed JSON. All jobs with the same environment share one row.
CREATE TABLE environments (id INTEGER PRIMARY KEY, digest BLOB NOT NULL UNIQUE, body BLOB NOT NULL);
CREATE TABLE observed_environments (
    observation INTEGER PRIMARY KEY REFERENCES observations ON DELETE CASCADE,
    environment INTEGER NOT NULL
);
