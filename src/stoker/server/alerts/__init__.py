"""Alerts: notices what a team should hear of without looking, and sends it to their webhooks."""
