"""Checks a config, traces its flow, and makes the graph that the workers execute."""
