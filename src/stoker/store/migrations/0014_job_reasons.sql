ALTER TABLE jobs ADD COLUMN skip_cause TEXT;
ALTER TABLE jobs ADD COLUMN public_reason TEXT NOT NULL DEFAULT '';
UPDATE jobs SET public_reason = substr(reason, 1, instr(reason || ': ', ': ') - 1) WHERE status = 'queued';
