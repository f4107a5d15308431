"""How events arrive (webhooks, polling, schedules and `workflow_run`), are queued, and are consumed."""
