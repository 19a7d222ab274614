"""Scores sampled rows by a model's reward functions, and sums the parts by weight."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace

from chatflow.config.schema import FaultConfig, ModelConfig
from chatflow.data.dataset import Dataset
from chatflow.data.names import aside
from chatflow.records.errors import Refused, RunFailed
from chatflow.records.scores import WITHIN_RANGE, is_out_of_range
from chatflow.rewards.callers import Caller, caller_for
from chatflow.rewards.failures import handle_failure
from chatflow.rewards.kinds import RewardFunction, load_function
from chatflow.rewards.part import RewardPart, score_part
from chatflow.rewards.results import BadResult
from chatflow.rewards.signatures import Row, data_columns
from chatflow.user_code import EventLoop

CLASSIFIER = "classifier"
MAX_REASON = 16_000  # characters


@dataclass
class Scores:
    """The rewards of a batch. Every list of floats has a value for each row, and NaN means unscored."""

    total: list[float]
    parts: dict[str, list[float]] = field(default_factory=dict)
    """Before weighting, by function name, and `classifier`."""
    weights: dict[str, float] = field(default_factory=dict)
    """The weight of each of `parts`."""
    extras: dict[str, list[float]] = field(default_factory=dict)
    """Further numbers that functions reported, as `FUNCTION/NAME`."""
    failures: list[str] = field(default_factory=list)
    """A message for each failed call that left its rows unscored."""
    reasons: dict[str, dict[int, str]] = field(default_factory=dict)
    """Texts that functions reported, as `FUNCTION/NAME`, each for the rows that have one."""

    def add(self, function: str, part: RewardPart) -> None:
        """Adds a function's part, sorted so that the order in which its calls ended does not show."""
        self.parts[function] = part.values
        self.extras |= {f"{function}/{name}": part.extras[name] for name in sorted(part.extras)}
        for name in sorted(part.reasons):
            self.reasons[f"{function}/{name}"] = {row: _shortened(text) for row, text in part.reasons[name].items()}
        self.failures += [message for _, message in sorted(part.failures)]

    def numbers_of(self, row: int) -> dict[str, float]:
        """Every part, and the further numbers that this row has, whichever rows it was scored with."""
        extras = {name: values[row] for name, values in self.extras.items() if not math.isnan(values[row])}
        return {name: values[row] for name, values in self.parts.items()} | extras

    def reasons_of(self, row: int) -> dict[str, str]:
        return {name: texts[row] for name, texts in self.reasons.items() if row in texts}


class RewardFunctions:
    """The loaded reward functions of one model, which score rows together. `key` is the model's place in the config."""

    def __init__(self, config: ModelConfig, key: str, faults: FaultConfig | None = None) -> None:
        self._key, self._classifier_weight = key, config.classifier_weight
        max_abandoned = (faults or FaultConfig()).max_abandoned_threads
        self._functions: dict[str, RewardFunction] = {}
        self._callers: dict[str, Caller] = {}
        self.warnings: list[str] = []
        loop = EventLoop("chatflow-rewards")
        for index, entry in enumerate(config.functions):
            function = load_function(entry, f"{key}.functions.{index}")
            if function.name in self._functions or (function.name == CLASSIFIER and config.path):
                raise Refused(
                    f'{function.key}: two parts would be logged as "{function.name}"; '
                    "write this entry as {function: ..., name: another_name}"
                )
            self._functions[function.name] = function
            self._callers[function.name] = caller_for(function, loop, config.env, max_abandoned)
            if warning := function.unused_setting():
                self.warnings.append(f"{function.key}: {warning}")

    def close(self) -> None:
        """Ends the processes of the functions that have any. A later `score` starts new ones."""
        for caller in self._callers.values():
            caller.close()

    def check(self, columns: Collection[str]) -> None:
        """Refuses a function that requires an argument which neither the run nor these data columns give."""
        renames = aside(columns)
        names = data_columns([renames.get(name, name) for name in columns])
        for function in self._functions.values():
            function.check(names)

    def check_rows(self, dataset: Dataset, is_only_reward: bool) -> Iterator[str]:
        """The warnings of each function's `RewardFunction.check_rows`."""
        for function in self._functions.values():
            yield from function.check_rows(dataset, is_only_reward)

    def score(
        self,
        rows: Sequence[Row],
        classifier: Sequence[float] | None = None,
        on_progress: Callable[[], object] | None = None,
        step: int = 0,
        steps: int = 0,
    ) -> Scores:
        """Scores `rows` by every function, and adds the `classifier`'s scores if there are any.

        `on_progress` is called on this thread whenever a call ends. `step` counts from 1.
        A part that is None or NaN drops out of its row's sum. A row with no part left, or with a part
        that failed, is unscored.
        """
        scores, failed = Scores([]), set[int]()
        weights = scores.weights = {name: function.entry.weight for name, function in self._functions.items()}
        if classifier is not None:
            scores.parts[CLASSIFIER] = [float(value) for value in classifier]
            weights[CLASSIFIER] = self._classifier_weight
            check_classifier(self._key, scores.parts[CLASSIFIER], self._classifier_weight)
        state = SimpleNamespace(global_step=max(step - 1, 0), max_steps=steps)
        for name, function in self._functions.items():
            part = score_part(function, self._callers[name], rows, state, on_progress or (lambda: None))
            scores.add(name, part)
            if weights[name]:
                failed |= part.failed
        counted = {name: weight for name, weight in weights.items() if weight} or weights
        for index in range(len(rows)):
            terms = {name: weight * scores.parts[name][index] for name, weight in counted.items()}
            terms = {name: term for name, term in terms.items() if not math.isnan(term)}
            total = math.fsum(terms.values()) if terms and index not in failed else math.nan
            if is_out_of_range(total):
                largest = max((name for name in terms if name in self._functions), key=lambda name: abs(terms[name]))
                error = BadResult(f"brought the sum of the parts to {total:g}, which must be {WITHIN_RANGE}")
                scores.failures.append(handle_failure(self._functions[largest], [rows[index]], error))
                total = math.nan
            scores.total.append(total)
        return scores


def check_classifier(key: str, scores: Iterable[float], weight: float) -> None:
    """Raises `RunFailed` if a classifier's score is out of range, before or after weighting."""
    for score in scores:
        if is_out_of_range(score) or is_out_of_range(weight * score):
            raise RunFailed(
                f"{key}: its classifier gave {score:g} and classifier_weight is {weight:g}, but their product must be "
                f"{WITHIN_RANGE}; lower the weight, or check the classifier's weights and dtype"
            )


def _shortened(reason: str) -> str:
    """Cuts a reason that is too long in its middle, since a judge's verdict may stand at either end."""
    if len(reason) <= MAX_REASON:
        return reason
    half = MAX_REASON // 2
    return f"{reason[:half]} [… {len(reason) - MAX_REASON:,} more characters …] {reason[-half:]}"
