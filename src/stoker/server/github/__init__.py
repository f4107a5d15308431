"""The service's traffic with GitHub: check runs and commit statuses, buttons, tokens and polling."""
