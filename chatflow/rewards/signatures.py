"""Tells TRL's, verl's and OpenRLHF's signatures apart, builds their arguments and reads their results."""

import copy
import inspect
import math
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from chatflow.data.images import ImageRef
from chatflow.data.names import FIELDS, aside, set_aside
from chatflow.envs import snapshots
from chatflow.flow.leaves import replace_leaves
from chatflow.records.errors import Refused, suggest
from chatflow.records.scores import WITHIN_RANGE, is_out_of_range, quoted

Row = Mapping[str, Any]
Getter = Callable[[Row], Any]

SAMPLED = ("text", "completion_ids", "prompt_ids", "raw_prompt", "raw_text")
"""What sampling adds to a row. A data column with one of these names is there as `data_NAME`."""
RUN_ARGUMENTS = ("trainer_state", "log_metric", "log_extra")
_OF_AN_EPISODE = ("env_reward", "env_transcript", "env_error")
_OF_A_SAMPLE = ("completion_ids", "prompt_ids", "prompt_index", "finish_reason", *_OF_AN_EPISODE)
_TRUTHS = ("ground_truth", "label", "answer", "solution")
_VERL_BATCH = {f"{name}s": name for name in ("data_source", "solution_str", "ground_truth", "extra_info")}


class BadResult(Exception):
    """A function returned something that is no score."""


RowScore = tuple[float, dict[str, float | str]] | BadResult
"""A row's score with any further numbers and texts, or what is wrong with them."""


class CallLog:
    """What one call passes to TRL's `log_metric` and `log_extra`. A function may call them once, or for each sample."""

    def __init__(self) -> None:
        self._metrics: dict[str, list[Any]] = {}
        self._columns: dict[str, list[Any]] = {}

    def metric(self, name: str, value: Any) -> None:
        self._metrics.setdefault(name, []).append(_unwrapped(value))

    def extra(self, name: str, values: Any) -> None:
        values = _listed(values)
        self._columns.setdefault(name, []).extend(values if isinstance(values, list | tuple) else [values])

    def values(self) -> dict[str, Any]:
        """Each name's column, or the mean of its numbers."""
        logged: dict[str, Any] = dict(self._columns)
        for name, values in self._metrics.items():
            known = [_float(value) for value in values if isinstance(value, numbers.Real)]
            known = [value for value in known if not math.isnan(value)]
            logged[name] = sum(known) / len(known) if known else values[-1]
        return logged


class Signature:
    """A reward function's calling convention, found from its argument names. `what` names the function in errors."""

    def __init__(self, function: Callable[..., Any], params: Mapping[str, Any], what: str) -> None:
        self._params, self._what = params, what
        try:
            declared = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            raise Refused(f"{what} is not a function with named arguments; wrap it in one") from None
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in declared)
        self._declared = {p.name: p for p in declared if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        is_function = inspect.isfunction(function)
        self._bound = () if is_function or "self" in self._declared else ("self",)  # as in a method's signature
        names = list(self._declared)
        self.per_sample = "solution_str" in names
        self._is_verl = self.per_sample or "solution_strs" in names
        self._own: dict[str, Getter]
        if self.per_sample:
            self._own = {"solution_str": lambda row: row["text"], "prompt": lambda row: row["prompt"]}
        elif "solution_strs" in names:
            self._own = {"solution_strs": lambda row: row["text"]}
        elif "completions" not in names and ("queries" in names or names[1:3] == ["prompts", "labels"]):
            getters: tuple[Getter, ...] = (_query, lambda row: row["raw_prompt"], _label)
            usual = ("queries", "prompts", "labels")
            # OpenRLHF calls by position, so the names are the author's choice.
            self._own = dict(zip(usual if set(names) <= set(usual) else names, getters, strict=False))
        elif self._takes_all or {"completions", "completion_ids"} & set(names):
            self._own = {"prompts": lambda row: row["prompt"], "completions": _completion}
        else:
            raise Refused(
                f"{what} takes ({', '.join(names)}), so it would never see a completion; write it as "
                "f(completions, **kwargs), f(solution_str, ground_truth) or f(queries, prompts, labels)"
            )
        self._own |= {name: _column(name) for name in _OF_A_SAMPLE}
        if unknown := [name for name in params if name not in names and not self._takes_all]:
            raise Refused(f'{what} has no argument "{unknown[0]}" for its params; {suggest(unknown[0], names)}')

    def bind(self, columns: Mapping[str, str]) -> dict[str, Getter]:
        """Returns, for each argument, a function that takes its value from a row. `columns` is from `data_columns`."""
        data = {name: _column(stored) for name, stored in columns.items() if name not in ("prompt", snapshots.COLUMN)}
        # A column whose name the convention has taken is offered as `data_NAME`.
        taken = {*self._own, *RUN_ARGUMENTS, *self._bound} - {*FIELDS, "prompt_index"}
        data |= {new: data[old] for old, new in aside(data, taken).items()}
        data = {name: getter for name, getter in data.items() if name not in self._bound}
        offered = ({"environments": environment_of} if snapshots.COLUMN in columns else {}) | data | self._own
        getters = offered.copy() if self._takes_all else {}
        folded = {name.lower(): getter for name, getter in data.items()}
        # verl passes its four arguments by keyword, so a function may take any of them through **kwargs.
        of_verl = _VERL_BATCH.values() if self.per_sample else _VERL_BATCH
        required = {name for name, parameter in self._declared.items() if parameter.default is parameter.empty}
        for name in [*self._declared, *(of_verl if self._is_verl and self._takes_all else ())]:
            single = _VERL_BATCH.get(name, name) if "solution_strs" in self._own else name
            getter = offered.get(name) or folded.get(single.lower())
            if single == "ground_truth" and {"reward_model", *_TRUTHS} & set(columns):
                getter = ground_truth
            if single == "extra_info" and self._is_verl:
                getter = _or_empty_dict(getter or _column("extra_info"))
            elif single == "extra_info" and getter is None and name in required:
                getter = _column("extra_info")
            if getter is not None:
                getters[name] = getter
            elif name == "environments" and name in required and name not in self._params:
                raise Refused(
                    f'{self._what} needs "environments", which only the episodes of an environment class of TRL have; '
                    "pass one as generate(env=...). For a cf.Env, take env_reward or env_transcript"
                )
            elif name in required and name not in (*self._params, *RUN_ARGUMENTS):
                raise Refused(
                    f'{self._what} needs "{name}", which is no column of the data; {suggest(name, offered)} '
                    f"(data.columns: {{{name}: COLUMN}} maps one)"
                )
        return {name: getter for name, getter in getters.items() if name not in self._params}

    def arguments(
        self, values: Mapping[str, list[Any]], trainer_state: Any, log: CallLog
    ) -> tuple[list[Any], dict[str, Any]]:
        """Builds the arguments of one call, from the `argument_values` of its rows."""
        run = {"trainer_state": trainer_state, "log_metric": log.metric, "log_extra": log.extra}
        keywords: dict[str, Any] = {name: v[0] if self.per_sample else v for name, v in values.items()}
        all_of_run = self._takes_all and "completions" in self._own
        keywords |= {name: value for name, value in run.items() if all_of_run or name in self._declared}
        keywords |= self._params
        by_position = [p for p in self._declared.values() if p.kind is p.POSITIONAL_ONLY]
        return [keywords.pop(p.name, p.default) for p in by_position], keywords

    def read(self, result: Any, count: int, log: CallLog) -> list[RowScore]:
        """Turns a call's result into a score for each of `count` rows, with the values that it put in `log`."""
        try:
            return self._read(result, count, log.values())
        except BadResult:
            raise
        except Exception as error:  # of an object's own methods, such as `tolist`
            raise BadResult(f"returned {quoted(result)}, which cannot be read: {quoted(error)}") from None

    def _read(self, result: Any, count: int, logs: Mapping[str, Any]) -> list[RowScore]:
        if self.per_sample:
            result = [result]
        elif isinstance(result, Mapping):
            if "rewards" not in result:
                raise BadResult(f'returned a dict without "rewards" (it has {_keys(result)})')
            if not isinstance(extra_logs := _listed(result.get("extra_logs")) or {}, Mapping):
                raise BadResult(f"returned {quoted(extra_logs)} as extra_logs; return a dict of numbers by name")
            result, logs = result["rewards"], {**logs, **extra_logs}
        result = _listed(result)
        if isinstance(result, numbers.Real):
            if count > 1:
                raise BadResult(
                    f"returned one number for {count} completions; return a list with a score for each, "
                    "or set batch_size: 1 if it scores one sample at a time"
                )
            result = [result]
        if not isinstance(result, list | tuple):
            raise BadResult(f"returned {quoted(result)}; return a list with a score for each completion")
        if len(result) != count:
            raise BadResult(f"returned {len(result)} scores for {count} completions; return one for each")
        scores = [_row_score(value) for value in result]
        for name, logged in logs.items():
            logged = _unwrapped(logged)
            values = logged if isinstance(logged, list | tuple) and len(logged) == count else [logged] * count
            for score, value in zip(scores, values, strict=True):
                if not isinstance(score, BadResult):
                    score[1].update(_extras_in({name: value}))
        return scores


def argument_values(getters: Mapping[str, Getter], rows: Sequence[Row]) -> dict[str, list[Any]]:
    """Each argument's value for each row. They are copies, so a function that edits them affects no other."""
    return {name: [_copied(getter(row)) for row in rows] for name, getter in getters.items()}


def data_columns(names: Collection[str]) -> dict[str, str]:
    """The names under which a function can ask for the columns of a sampled row, each with the row's name for it."""
    return {name: name for name in names if name not in SAMPLED} | set_aside(names)


def environment_of(row: Row) -> Any:
    return snapshots.restore_snapshot(row[snapshots.COLUMN])


def ground_truth(row: Row) -> Any:
    nested = row.get("reward_model")
    if isinstance(nested, Mapping) and row.get("ground_truth") is None:
        return nested.get("ground_truth")
    return next((row[name] for name in _TRUTHS if row.get(name) is not None), None)


def _extras_in(values: Mapping[str, Any]) -> dict[str, float | str]:
    """The numbers and the texts among `values`."""
    listed = {_storable(name): _unwrapped(value) for name, value in values.items()}
    kept = {name: value for name, value in listed.items() if isinstance(value, numbers.Real | str)}
    return {name: _storable(value) if isinstance(value, str) else _float(value) for name, value in kept.items()}


def _float(number: Any) -> float:
    try:
        return float(number)
    except OverflowError:  # an integer or a fraction beyond float64
        return math.inf if number > 0 else -math.inf


def _storable(value: Any) -> str:
    """A key or a reason as text that any file can hold."""
    return str(value).encode(errors="backslashreplace").decode()


def _keys(result: Mapping[Any, Any]) -> str:
    return ", ".join(map(_storable, result))[:200]


def _column(name: str) -> Getter:
    return lambda row: row.get(name)


def _or_empty_dict(getter: Getter) -> Getter:
    return lambda row: {} if (value := getter(row)) is None else value


def _completion(row: Row) -> Any:
    if isinstance(row["prompt"], str):
        return row["text"]
    return row.get("env_transcript") or [{"role": "assistant", "content": row["text"]}]


def _query(row: Row) -> Any:
    return row["raw_prompt"] + row["raw_text"]


def _label(row: Row) -> Any:
    label = ground_truth(row) if row.get("label") is None else row["label"]
    return "" if label is None else label


def _copied(value: Any) -> Any:
    if isinstance(value, list) and value and type(value[0]) is int:
        return value.copy()  # token ids, for which a deep copy is slow
    if not isinstance(value, list | dict | ImageRef):
        return value
    return copy.deepcopy(replace_leaves(value, ImageRef, ImageRef.lazy))


def _listed(value: Any) -> Any:
    """Tensors and arrays as Python values."""
    return value.tolist() if hasattr(value, "tolist") else value


def _unwrapped(value: Any) -> Any:
    """Like `_listed`, and a list of one value as that value."""
    value = _listed(value)
    return _listed(value[0]) if isinstance(value, list | tuple) and len(value) == 1 else value


def _row_score(value: Any) -> RowScore:
    try:
        return _read_score(value)
    except Exception:  # of an object's own methods, such as `__float__`
        return _no_score(value)


def _no_score(value: Any) -> BadResult:
    return BadResult(f"returned {quoted(value)} as a score; return {WITHIN_RANGE}, or None")


def _read_score(value: Any) -> RowScore:
    extras: dict[str, float | str] = {}
    if isinstance(value, Mapping):
        if "score" not in value:
            return BadResult(f'returned a dict without "score" (it has {_keys(value)})')
        value, extras = value["score"], _extras_in({k: v for k, v in value.items() if k != "score"})
    value = _unwrapped(value)
    if value is None:
        return math.nan, extras
    if not hasattr(value, "__float__") or is_out_of_range(score := _float(value)):
        return _no_score(value)
    return score, extras
