"""Removes samples: those of steps that will run again, and those that `samples.keep` no longer covers."""

from chatflow.compiler.preflight import JobSpec
from chatflow.compiler.sample_sources import sample_sources
from chatflow.storage.folder import Folder
from chatflow.storage.sample_files import file_name, files_by_step, thumbnails_name

_STEPS_IN_FLIGHT = 2  # the most that run beyond the last recorded one, without staleness


class SampleRetention:
    """The driver's part in a run's `samples/`, which the workers write.

    `may_differ` says that earlier jobs may have had another flow or another staleness, and so other files.
    """

    def __init__(self, samples: Folder, job: JobSpec, may_differ: bool) -> None:
        self._folder, self._config, self._may_differ = samples, job.config, may_differ
        self._sources = sample_sources(job.graph, job.config, job.roles)
        self._kept: dict[int, list[str]] = {}  # by step, the oldest first. Only with `samples.keep`

    def rewind(self, step: int, recorded: int | None) -> None:
        """Removes the files after `step`. `recorded` is the last step that the metrics have, if it is known."""
        must_list = self._may_differ or self._config.samples.keep or recorded is None or recorded < step or step < 1
        if not (self._folder.is_local or must_list):
            # An object store takes long to list a long run's files, and their names are known.
            assert recorded is not None
            for later in range(step + 1, recorded + self._config.schedule.max_staleness + _STEPS_IN_FLIGHT + 1):
                self._remove(self._names(later))
            return
        if self._folder.is_local:
            self._folder.tidy()
        files = files_by_step(self._folder)
        for later in [each for each in files if each > step]:
            self._remove(files.pop(later))
        self._kept = files if self._config.samples.keep else {}

    def step_ended(self, step: int) -> None:
        settings = self._config.samples
        if settings.keep is None:
            return
        if (names := self._names(step)) and settings.is_due(step, self._config.steps):
            self._kept[step] = names
        self.prune()

    def prune(self) -> None:
        """Removes the oldest steps' files that are beyond `samples.keep`."""
        while len(self._kept) > (self._config.samples.keep or 0):
            self._remove(self._kept.pop(next(iter(self._kept))))

    def _names(self, step: int) -> list[str]:
        return [file_name(step, source.suffix) for source in self._sources if source.sampler.when.includes(step)]

    def _remove(self, names: list[str]) -> None:
        for name in names:
            if self._config.with_vision or self._folder.is_local:  # in an object store it takes a request
                self._folder.remove(thumbnails_name(name))
            self._folder.remove(name)
