"""Removes samples: those of steps that will run again, and those that `samples.keep` no longer covers."""

from chatflow.compiler.preflight import JobSpec
from chatflow.compiler.sample_sources import sample_sources
from chatflow.storage.folder import Folder
from chatflow.storage.sample_files import file_name, files_by_step


class SampleRetention:
    """The driver's part in a run's `samples/`, which the workers write. It lists the folder only to rewind it."""

    def __init__(self, samples: Folder, job: JobSpec) -> None:
        self._folder, self._config = samples, job.config
        self._sources = sample_sources(job.graph, job.config, job.roles)
        self._kept: dict[int, list[str]] = {}  # by step, the oldest first. Only with `samples.keep`

    def rewind(self, step: int) -> None:
        """Removes the files after `step`."""
        self._folder.tidy()
        files = files_by_step(self._folder)
        for later in [each for each in files if each > step]:
            self._remove(files.pop(later))
        self._kept = files if self._config.samples.keep else {}

    def step_ended(self, step: int) -> None:
        settings = self._config.samples
        if settings.keep is None:
            return
        names = [file_name(step, source.suffix) for source in self._sources if source.sampler.when.includes(step)]
        if names and settings.is_due(step, self._config.steps):
            self._kept[step] = names
        while len(self._kept) > settings.keep:
            self._remove(self._kept.pop(next(iter(self._kept))))

    def _remove(self, names: list[str]) -> None:
        for name in names:
            self._folder.remove(name)
