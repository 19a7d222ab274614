"""Tells TRL's, verl's and OpenRLHF's signatures apart, and builds each one's arguments from sampled rows."""

import copy
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from chatflow.data.images import ImageRef
from chatflow.data.names import FIELDS, aside, set_aside
from chatflow.envs import snapshots
from chatflow.flow.leaves import replace_leaves
from chatflow.records.errors import Refused, suggest
from chatflow.rewards.results import CallLog

Row = Mapping[str, Any]
Getter = Callable[[Row], Any]
"""Takes the value of one argument from a row."""

SAMPLED = ("text", "completion_ids", "prompt_ids", "raw_prompt", "raw_text")
"""What sampling adds to a row. A data column with one of these names is there as `data_NAME`."""
RUN_ARGUMENTS = ("trainer_state", "log_metric", "log_extra")
_EPISODE_FIELDS = ("env_reward", "env_transcript", "env_error")
_SAMPLE_FIELDS = ("completion_ids", "prompt_ids", "prompt_index", "finish_reason", *_EPISODE_FIELDS)
_REFERENCE_COLUMNS = ("ground_truth", "label", "answer", "solution")
_VERL_BATCH = {f"{name}s": name for name in ("data_source", "solution_str", "ground_truth", "extra_info")}


class Signature:
    """A reward function's calling convention, found from its argument names. `label` names the function in errors."""

    def __init__(self, function: Callable[..., Any], params: Mapping[str, Any], label: str) -> None:
        self._params, self._label = params, label
        try:
            declared = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            raise Refused(f"{label} is not a function with named arguments; wrap it in one") from None
        self._has_kwargs = any(p.kind is p.VAR_KEYWORD for p in declared)
        self._declared = {p.name: p for p in declared if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        is_function = inspect.isfunction(function)
        # A method or a callable instance has `self` bound already, so a column of that name cannot be passed to it.
        self._bound = () if is_function or "self" in self._declared else ("self",)
        names = list(self._declared)
        self.per_sample = "solution_str" in names
        self._is_verl = self.per_sample or "solution_strs" in names
        self._of_convention: dict[str, Getter]  # the arguments that the calling convention defines
        if self.per_sample:
            self._of_convention = {"solution_str": lambda row: row["text"], "prompt": lambda row: row["prompt"]}
        elif "solution_strs" in names:
            self._of_convention = {"solution_strs": lambda row: row["text"]}
        elif "completions" not in names and ("queries" in names or names[1:3] == ["prompts", "labels"]):
            getters: tuple[Getter, ...] = (_query, lambda row: row["raw_prompt"], _label)
            usual = ("queries", "prompts", "labels")
            # OpenRLHF calls by position, so the names are the author's choice.
            self._of_convention = dict(zip(usual if set(names) <= set(usual) else names, getters, strict=False))
        elif self._has_kwargs or {"completions", "completion_ids"} & set(names):
            self._of_convention = {"prompts": lambda row: row["prompt"], "completions": _completion}
        else:
            raise Refused(
                f"{label} takes ({', '.join(names)}), so it would never see a completion; write it as "
                "f(completions, **kwargs), f(solution_str, ground_truth) or f(queries, prompts, labels)"
            )
        self._of_convention |= {name: _column(name) for name in _SAMPLE_FIELDS}
        if unknown := [name for name in params if name not in names and not self._has_kwargs]:
            raise Refused(f'{label} has no argument "{unknown[0]}" for its params; {suggest(unknown[0], names)}')

    def bind(self, columns: Mapping[str, str]) -> dict[str, Getter]:
        """Returns, for each argument, a function that takes its value from a row. `columns` is from `data_columns`."""
        data = {name: _column(stored) for name, stored in columns.items() if name not in ("prompt", snapshots.COLUMN)}
        # A column whose name the convention has taken is offered as `data_NAME`.
        taken = {*self._of_convention, *RUN_ARGUMENTS, *self._bound} - {*FIELDS, "prompt_index"}
        data |= {new: data[old] for old, new in aside(data, taken).items()}
        data = {name: getter for name, getter in data.items() if name not in self._bound}
        offered = ({"environments": environment_of} if snapshots.COLUMN in columns else {}) | data | self._of_convention
        getters = offered.copy() if self._has_kwargs else {}
        folded = {name.lower(): getter for name, getter in data.items()}
        # verl passes its four arguments by keyword, so a function may take any of them through **kwargs.
        of_verl = _VERL_BATCH.values() if self.per_sample else _VERL_BATCH
        required = {name for name, parameter in self._declared.items() if parameter.default is parameter.empty}
        for name in [*self._declared, *(of_verl if self._is_verl and self._has_kwargs else ())]:
            single = _VERL_BATCH.get(name, name) if "solution_strs" in self._of_convention else name
            getter = offered.get(name) or folded.get(single.lower())
            if single == "ground_truth" and {"reward_model", *_REFERENCE_COLUMNS} & set(columns):
                getter = ground_truth
            if single == "extra_info" and self._is_verl:
                getter = _or_empty_dict(getter or _column("extra_info"))
            elif single == "extra_info" and getter is None and name in required:
                getter = _column("extra_info")
            if getter is not None:
                getters[name] = getter
            elif name == "environments" and name in required and name not in self._params:
                raise Refused(
                    f'{self._label} needs "environments", which only the episodes of an environment class of TRL have; '
                    "pass one as generate(env=...). For a cf.Env, take env_reward or env_transcript"
                )
            elif name in required and name not in (*self._params, *RUN_ARGUMENTS):
                raise Refused(
                    f'{self._label} needs "{name}", which is no column of the data; {suggest(name, offered)} '
                    f"(data.columns: {{{name}: COLUMN}} maps one)"
                )
        return {name: getter for name, getter in getters.items() if name not in self._params}

    def arguments(
        self, values: Mapping[str, list[Any]], trainer_state: Any, log: CallLog
    ) -> tuple[list[Any], dict[str, Any]]:
        """Builds the arguments of one call, from the `argument_values` of its rows."""
        run = {"trainer_state": trainer_state, "log_metric": log.metric, "log_extra": log.extra}
        keywords: dict[str, Any] = {name: v[0] if self.per_sample else v for name, v in values.items()}
        all_of_run = self._has_kwargs and "completions" in self._of_convention
        keywords |= {name: value for name, value in run.items() if all_of_run or name in self._declared}
        keywords |= self._params
        by_position = [p for p in self._declared.values() if p.kind is p.POSITIONAL_ONLY]
        return [keywords.pop(p.name, p.default) for p in by_position], keywords


def argument_values(getters: Mapping[str, Getter], rows: Sequence[Row]) -> dict[str, list[Any]]:
    """Each argument's value for each row. They are copies, so a function that edits them affects no other."""
    return {name: [_copied(getter(row)) for row in rows] for name, getter in getters.items()}


def data_columns(names: Collection[str]) -> dict[str, str]:
    """The names under which a function can ask for the columns of a sampled row, each with the row's name for it."""
    return {name: name for name in names if name not in SAMPLED} | set_aside(names)


def environment_of(row: Row) -> Any:
    """A copy of the TRL environment of a row's episode."""
    return snapshots.restore_snapshot(row[snapshots.COLUMN])


def ground_truth(row: Row) -> Any:
    """A row's reference answer: verl's `reward_model.ground_truth`, or one of the usual columns."""
    nested = row.get("reward_model")
    if isinstance(nested, Mapping) and nested.get("ground_truth") is not None and row.get("ground_truth") is None:
        return nested["ground_truth"]
    return next((row[name] for name in _REFERENCE_COLUMNS if row.get(name) is not None), None)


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
