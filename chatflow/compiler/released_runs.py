"""Lets a run that the first release began go on where today's checks refuse its data.

Such a run keeps that release's way of reading and encoding rows, with which it has trained so far.
"""

from collections.abc import Callable
from contextlib import suppress

from chatflow.algorithms import reward_model
from chatflow.config.schema import Config, ReleasedDataConfig
from chatflow.data.dataset import Dataset, read_dataset
from chatflow.flow.graph import Graph
from chatflow.records.errors import Refused, RunFailed
from chatflow.report.logs import metrics_log, silently
from chatflow.storage.folder import Folder
from chatflow.storage.run_status import read_status


def as_released(config: Config, run: str | Folder) -> tuple[Config, Dataset] | None:
    """The config and the training rows for that release's way, if `run` has trained on those rows in no other."""
    # Whatever is wrong here, the refusal that led here is the one to report.
    with suppress(Refused, RunFailed, ValueError, KeyError, TypeError, AttributeError):
        folder = Folder(run) if isinstance(run, str) else run
        stored = read_status(folder)
        if stored and stored.has_released_tokenization and has_trained(folder):
            data = ReleasedDataConfig.of(config.data)
            train = read_dataset(data, "train")
            if stored.identity["data"]["train"] == f"rows {train.fingerprint}":
                return config.model_copy(update={"data": data}), train
    return None


def has_trained(folder: Folder) -> bool:
    """False for a run whose first step met a bug, which starts again as a new run does."""
    if (folder / "checkpoints").names():
        return True
    return any(row["step"] for row in metrics_log(folder, silently).rows())


def trace_as_released(trace: Callable[[tuple[str, ...]], Graph], columns: tuple[str, ...]) -> Graph:
    """Traces a flow on data with these columns. That release's `reward_model` flow did not read `margin`."""
    graph = trace(columns)
    if any(node.function is reward_model.margins for node in graph.nodes.values()):
        return trace(tuple(name for name in columns if name != "margin"))
    return graph
