"""The kinds of reward function that an entry of `functions` can name: a user's own, a server, or a built-in one.

To add a built-in one, write a subclass of `RewardFunction` and give it a row in `_BUILT_IN`. No other package knows a
kind by its name: each asks the class that `kind_of` returns.
"""

import importlib.util
import inspect
import logging
import os
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from chatflow.config.objects import is_in_memory
from chatflow.config.pickling import pickle_whole
from chatflow.config.redaction import is_server
from chatflow.config.schema import RewardFunctionConfig
from chatflow.config.source import load_object
from chatflow.data.dataset import Dataset
from chatflow.records.errors import Refused
from chatflow.rewards import maths, row_checks
from chatflow.rewards.judge import Judge, rubric_fields
from chatflow.rewards.pool_process import Setup
from chatflow.rewards.server import RewardServer
from chatflow.rewards.signatures import Getter, Row, Signature

_SERVER_TIMEOUT, _SERVER_RETRIES = 60.0, 2
_JUDGE_TIMEOUT, _JUDGE_RETRIES, _JUDGE_CONCURRENCY = 120.0, 6, 16
_ASYNC_CONCURRENCY, _CODE_CONCURRENCY = 32, 16
_REFERENCE_WARNINGS = 5  # from one worker, so that a dataset full of them does not flood the log


class Reads(NamedTuple):
    """What a reward function reads of a row."""

    columns: set[str]
    ground_truth: bool
    """Whether it asks for the ground truth, which may stand in one of several columns."""
    code: Callable[..., Any] | None = None
    """The user's function, whose source may name more columns."""


class RewardFunction:
    """The loaded function of one entry, with its signature and the limits on its calls.

    This class serves a user's own function. A subclass changes the defaults, and what happens around the calls.
    """

    is_remote = False
    """Whether a call is an HTTP request, which has a timeout of its own and so ends by itself."""
    none_is_failure = False
    """Whether a score of None leaves the whole row unscored. Otherwise only this part drops out of the row's sum."""
    uses_sandbox = False
    """Whether it runs a completion's code, for which a machine or an image needs the sandbox."""
    connection_params: frozenset[str] = frozenset()
    """The `params` that only say how a server is reached. They may change when a run resumes."""

    def __init__(
        self, entry: RewardFunctionConfig, key: str, call: Any, name: str, params: Mapping[str, Any], label: str = ""
    ) -> None:
        """`key` is the entry's place in the config. `params` are passed to `call`, and `label` names it in messages."""
        self.entry, self.key = entry, key
        self.name, self.label = entry.name or name, f"{key}: {label or name}"
        if inspect.isclass(call) or not callable(call):
            raise Refused(f"{self.label} is not a function; name a function, or an instance that can be called")
        self.call: Callable[..., Any] = call
        self.signature = Signature(call, params, self.label)
        self.is_async = any(map(inspect.iscoroutinefunction, (call, type(call).__call__)))
        self.batch_size = 1 if self.signature.per_sample else entry.batch_size
        self.timeout, self.retries = entry.timeout, entry.retries or 0
        self.concurrency = entry.concurrency or (_ASYNC_CONCURRENCY if self.is_async else 1)

    @classmethod
    def addresses(cls, entry: RewardFunctionConfig) -> list[str]:
        """The URLs that the op workers must be able to reach."""
        return []

    @classmethod
    def reads(cls, entry: RewardFunctionConfig, columns: Sequence[str]) -> Reads:
        """Which of the data's `columns` the function asks for."""
        if is_server(entry.function) or ":" not in entry.function:  # a server, or a built-in function
            return Reads(set(), ground_truth=True)
        function = load_object(entry.function, "functions")
        arguments = {*inspect.signature(function).parameters}
        arguments |= {name.removesuffix("s") for name in arguments - {"completions"}}  # as verl names a batch's
        named = {column for column in columns if column.lower() in arguments or column in arguments}
        return Reads(named, ground_truth=bool(arguments & {"ground_truth", "label"}), code=function)

    def check(self, columns: Mapping[str, str]) -> None:
        """Refuses data that lacks something which the function needs. `columns` is from `data_columns`."""
        self.signature.bind(columns)

    def check_rows(self, dataset: Dataset, is_only_reward: bool) -> Iterable[str]:
        """Warnings about rows that the function cannot score. It may refuse data in which it can score none."""
        return ()

    def unused_setting(self) -> str | None:
        """A warning about a setting of the entry that has no effect, if there is one."""
        entry = self.entry
        if self.signature.per_sample and (entry.batch_size or 1) > 1:
            return "batch_size has no effect, since each call gets one sample; set concurrency instead"
        if not self.batch_size:
            if (entry.processes or 1) > 1:
                return "only one of its processes works while one call scores a whole batch; set batch_size too"
            if (entry.concurrency or 1) > 1:
                return "concurrency has no effect while one call scores a whole batch; set batch_size too"
        if entry.processes and entry.concurrency and entry.processes != entry.concurrency:
            calls = min(entry.processes, entry.concurrency)
            return (
                f"each process runs one call at a time, so {calls} run at once; set only processes, and not concurrency"
            )
        return None

    def pool_setup(self) -> Setup:
        """What a process of a pool needs to load the function. Refuses one that cannot run in another process."""
        entry, key = self.entry, self.key
        try:
            pickle.dumps(entry.params)
        except Exception as error:  # pickling raises whatever an object's own code does
            raise Refused(
                f"{key}.params cannot be sent to the function's processes: {error}; pass plain values"
            ) from None
        pickled = pickle_whole(self.call, key).data if is_in_memory(entry.function) else None
        return Setup(entry.function, entry.params, key, pickled)

    def warn_about(self, rows: Sequence[Row], getters: Mapping[str, Getter]) -> None:
        """Logs warnings about the data of rows that have just been scored. `getters` is from `Signature.bind`."""


class _RemoteFunction(RewardFunction):
    """A function that asks an HTTP server."""

    is_remote = True

    def pool_setup(self) -> Setup:
        raise Refused(f"{self.key}.processes: a server runs its own code; set concurrency for more requests at once")


class _ServerFunction(_RemoteFunction):
    """An entry that is the URL of a reward server."""

    def __init__(self, entry: RewardFunctionConfig, key: str) -> None:
        timeout = entry.timeout or _SERVER_TIMEOUT
        server = RewardServer(entry.function, timeout, key)
        super().__init__(entry, key, server, "server", entry.params, server.address)
        self.timeout, self.retries = timeout, _SERVER_RETRIES if entry.retries is None else entry.retries

    @classmethod
    def addresses(cls, entry: RewardFunctionConfig) -> list[str]:
        return [entry.function]


class _JudgeFunction(_RemoteFunction):
    """The built-in `judge`."""

    none_is_failure = True  # if only its part dropped out, the sum would count a reply without a verdict as 0
    connection_params = frozenset({"base_url", "api_key", "headers"})

    def __init__(self, entry: RewardFunctionConfig, key: str) -> None:
        timeout = entry.timeout or _JUDGE_TIMEOUT
        self._judge = judge = Judge(entry.params, timeout, key)
        super().__init__(entry, key, judge, "judge", {}, f"the judge at {judge.address}")
        self.timeout, self.retries = timeout, _JUDGE_RETRIES if entry.retries is None else entry.retries
        self.concurrency = entry.concurrency or _JUDGE_CONCURRENCY

    @classmethod
    def addresses(cls, entry: RewardFunctionConfig) -> list[str]:
        url = str(entry.params.get("base_url"))
        return [url] if "://" in url else []

    @classmethod
    def reads(cls, entry: RewardFunctionConfig, columns: Sequence[str]) -> Reads:
        fields = {name.lower().partition(".")[0] for name in rubric_fields(entry.params["rubric"])}
        return Reads({column for column in columns if column.lower() in fields}, ground_truth="ground_truth" in fields)

    def check(self, columns: Mapping[str, str]) -> None:
        self._judge.check_rubric(self.signature.bind(columns))


class _CodeFunction(RewardFunction):
    """The built-in `code`."""

    uses_sandbox = True

    def __init__(self, entry: RewardFunctionConfig, key: str) -> None:
        from chatflow.rewards.code import CodeReward  # with the sandbox, which other runs need not load

        limits = ({"timeout": entry.timeout} if entry.timeout else {}) | entry.params
        super().__init__(entry, key, CodeReward(limits, key), "code", {})
        self.timeout = None  # the sandbox enforces it, since a timeout is the completion's failure and scores 0
        self.concurrency = entry.concurrency or min(len(os.sched_getaffinity(0)), _CODE_CONCURRENCY)

    @classmethod
    def reads(cls, entry: RewardFunctionConfig, columns: Sequence[str]) -> Reads:
        from chatflow.rewards.code_tests import COLUMNS

        return Reads({*COLUMNS}, ground_truth=True)

    def check_rows(self, dataset: Dataset, is_only_reward: bool) -> Iterable[str]:
        return row_checks.unusable_tests(dataset, is_only_reward)

    def unused_setting(self) -> str | None:
        if self.entry.timeout and self.entry.params.get("timeout", self.entry.timeout) != self.entry.timeout:
            return "timeout has no effect, since params.timeout is set too; remove one of them"
        return super().unused_setting()

    def pool_setup(self) -> Setup:
        raise Refused(f"{self.key}.processes: each sample has a sandbox of its own; set concurrency for more at once")


class _MathFunction(RewardFunction):
    """The built-in `math`."""

    def __init__(self, entry: RewardFunctionConfig, key: str) -> None:
        if importlib.util.find_spec("math_verify") is None:
            absent = ModuleNotFoundError(name="math_verify")
            raise Refused(f"{key}: the math reward needs: pip install math-verify") from absent
        super().__init__(entry, key, maths.math, "math", entry.params)
        self._warned: set[int] = set()  # by `prompt_index`

    def check_rows(self, dataset: Dataset, is_only_reward: bool) -> Iterable[str]:
        return () if "ground_truth" in self.entry.params else row_checks.unreadable_references(dataset)

    def pool_setup(self) -> Setup:
        return super().pool_setup()._replace(reference=f"{maths.__name__}:math", uses_math_verify=True)

    def warn_about(self, rows: Sequence[Row], getters: Mapping[str, Getter]) -> None:
        if (reference_of := getters.get("ground_truth")) is None:  # `params` gives it
            return
        for index, row in {row["prompt_index"]: row for row in rows}.items():
            may_warn = index not in self._warned and len(self._warned) < _REFERENCE_WARNINGS
            if may_warn and (problem := maths.reference_problem(reference_of(row), parse=True)):
                self._warned.add(index)
                more = " Further such rows are not reported." if len(self._warned) == _REFERENCE_WARNINGS else ""
                logging.getLogger("chatflow").warning("%s, at prompt_index %d, %s%s", self.label, index, problem, more)


_BUILT_IN: dict[str, type[_JudgeFunction | _CodeFunction | _MathFunction]] = {
    "judge": _JudgeFunction,
    "code": _CodeFunction,
    "math": _MathFunction,
}


def kind_of(entry: RewardFunctionConfig) -> type[RewardFunction]:
    """The class that serves an entry, for what can be known without loading it. Its secrets may be masked."""
    return _ServerFunction if is_server(entry.function) else _BUILT_IN.get(entry.function, RewardFunction)


def load_function(entry: RewardFunctionConfig, key: str) -> RewardFunction:
    """Loads what an entry names. `key` is the entry's place in the config."""
    if "://" in entry.function:
        return _ServerFunction(entry, key)
    if entry.function in _BUILT_IN:
        return _BUILT_IN[entry.function](entry, key)
    name = entry.function.rpartition(":")[2]
    return RewardFunction(entry, key, load_object(entry.function, key), name, entry.params)
