"""The report of a stored run: its curves, timeline, bottlenecks and warnings."""
