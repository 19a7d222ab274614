"""The names of a run folder's files, and the version of their format."""

FORMAT = 1
RUN = "run.json"
CONFIG = "config.yaml"
GRAPH = "graph.json"
METRICS = "metrics.jsonl"
TASKS = "tasks.jsonl"
