"""Writes a torch profile of one rank's task."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from chatflow.records.errors import RunFailed
from chatflow.runtime.recordings import task_folder
from chatflow.schedule.tasks import TaskId
from chatflow.storage.folder import Folder

PROFILES = "profiles"


@contextmanager
def profiled(run: Folder, task: TaskId, rank: int, on_gpu: bool) -> Iterator[None]:
    kinds = torch.profiler.ProfilerActivity
    profile = torch.profiler.profile(activities=[kinds.CPU] + [kinds.CUDA] * on_gpu, record_shapes=True)
    with profile, torch.profiler.record_function(task.node):
        yield
    name = f"{'slice' if task.chunk < 0 else 'chunk'}-{abs(task.chunk)}-rank-{rank}.json.gz"
    try:
        with tempfile.TemporaryDirectory(prefix="chatflow-") as scratch:
            profile.export_chrome_trace(f"{scratch}/{name}")
            task_folder(run / PROFILES, task.step, task.node).write(name, Path(scratch, name).read_bytes())
    except (RunFailed, OSError) as error:
        logging.getLogger("chatflow").warning("the profile of %s was not written: %s", task, error)
