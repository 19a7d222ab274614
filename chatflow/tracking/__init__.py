"""A step's metrics, and the trackers that they are sent to."""
