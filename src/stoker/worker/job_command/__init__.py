"""Gives a job's steps the command `stoker`, and passes its calls on to the job API."""
