"""The names of a run folder's files, and the version of their format."""

FORMAT = 1
RUN = "run.json"
CONFIG = "config.yaml"
GRAPH = "graph.json"
METRICS = "metrics.jsonl"
TASKS = "tasks.jsonl"

# The key in `RUN` for the way in which a run reads and encodes rows. The first release did not record its own.
TOKENIZATION = "tokenization"
RELEASED_TOKENIZATION, CURRENT_TOKENIZATION = 1, 2
