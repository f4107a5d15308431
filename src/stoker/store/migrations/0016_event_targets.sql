ALTER TABLE events ADD COLUMN target TEXT NOT NULL DEFAULT '';
-- A handled event has no body any more. Its subject starts with the ref, or with '#' and the pull request's number.
UPDATE events SET target = substr(subject, 1, instr(subject || ' ', ' ') - 1) WHERE name IN ('push', 'pull_request');
UPDATE events SET target = ltrim(target, '#') WHERE name = 'pull_request';
-- A schedule's target matters only while its event waits.
UPDATE events SET target = coalesce((
    SELECT json_extract(CAST(body AS TEXT), '$.workflow') || ' ' || json_extract(CAST(body AS TEXT), '$.schedule')
    FROM event_bodies WHERE event = events.id AND json_valid(CAST(body AS TEXT))
), '') WHERE name = 'schedule' AND handled_at IS NULL;
