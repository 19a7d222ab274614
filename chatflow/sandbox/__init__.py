"""Runs a model's code under bubblewrap."""
