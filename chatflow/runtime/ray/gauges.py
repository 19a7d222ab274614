"""A run's latest metrics as gauges, which Ray exports to Prometheus."""

import re
from collections.abc import Mapping

from ray.util.metrics import Gauge


class Gauges:
    """One Ray gauge for each metric of a run."""

    def __init__(self, run: str) -> None:
        self._run = run
        self._gauges: dict[str, Gauge] = {}

    def set(self, row: Mapping[str, float | None]) -> None:
        for key, value in row.items():
            name = "chatflow_" + re.sub(r"\W", "_", key, flags=re.ASCII)
            if name not in self._gauges:
                self._gauges[name] = Gauge(name, f"{key} in the latest step", ("run",))
            self._gauges[name].set(value, {"run": self._run})
