-- The bisection of which a run or a job was a try, or 0.
ALTER TABLE runs ADD COLUMN bisection INTEGER NOT NULL DEFAULT 0;
ALTER TABLE observations ADD COLUMN bisection INTEGER NOT NULL DEFAULT 0;
