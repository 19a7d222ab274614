"""Runs a checked job: the main loop, the data cursor, the run folder and recovery."""
