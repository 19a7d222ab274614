"""Chooses the memory budgets that a config leaves at `auto`, for a placement on GPUs.

The choice reads the size of a GPU and never what is free on it, so a resumed run makes the same one.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from chatflow.config.schema import Config
from chatflow.flow.graph import MethodKind
from chatflow.planner import memory
from chatflow.planner.allocations import Allocations, Budgets, budgets_of
from chatflow.planner.devices import GB
from chatflow.planner.estimator import PASSES, Estimator, Routed
from chatflow.planner.workload import NO_TOKENS, Lengths, RowShape
from chatflow.records.groups import GroupId
from chatflow.rollout.engine import engine_class

_CHOICES = {
    "micro_batch_tokens": [2**power for power in range(8, 15)],  # at 16,384 a pass no longer waits for the host
    "kv_cache_tokens": [quarters * 2**power for power in range(10, 21) for quarters in (4, 5, 6, 7)],
}
# Which budget is raised, until calls have taken what share of the spare memory. Sampling needs both budgets,
# so micro-batches leave room for the cache before they take the rest.
_STAGES = (("micro_batch_tokens", 0.5), ("kv_cache_tokens", 0.8), ("micro_batch_tokens", 0.9))
_ACTIVATION_MARGIN = 1.5  # the size of a cache is known, but that of activations is an estimate
_OWN_ENGINE_BYTES = 4 * GB  # a second CUDA context, CUDA graphs, and the activations of its own batches, as in vLLM
_PASSES_PER_STAGE = 4  # with fewer micro-batches a pipeline stands idle for long
_SHORT_ROWS = RowShape(NO_TOKENS, Lengths.of([17]))  # these fill a micro-batch of any size, and every token is scored


def choose_budgets(estimator: Estimator, routed: Routed, allocations: Allocations) -> dict[str, Budgets]:
    """Every model's budgets. Those that the config sets stay, and so do the defaults on CPUs."""
    if not estimator.cluster.on_gpu:
        return budgets_of(estimator.config)
    return _Chooser(estimator, routed, allocations).choose()


def used_budgets(routed: Routed, model: str) -> list[str]:
    """The keys of the budgets that the flow's calls of this model depend on."""
    methods = routed.method_kinds(model)
    return ["micro_batch_tokens"] * bool(methods) + ["kv_cache_tokens"] * (MethodKind.GENERATE in methods)


class _Chooser:
    """A search that starts from the smallest budgets, and raises each in turn as far as every call still fits."""

    def __init__(self, estimator: Estimator, routed: Routed, allocations: Allocations) -> None:
        self._estimator, self._routed, config = estimator, routed, estimator.config
        # In whole gigabytes, since the size that one card reports differs a little between drivers.
        self._usable = replace(estimator.cluster, memory=estimator.cluster.memory // GB * GB).usable
        self._allocations = {
            group_id: allocation for group_id, allocation in allocations.items() if group_id in routed.calls
        }
        self._networks = {
            group_id: net
            for group_id, allocation in self._allocations.items()
            if (net := estimator.network(group_id, allocation))
        }
        self._open = [
            (model, key)
            for model in dict.fromkeys(group_id.model for group_id in self._networks)
            for key in used_budgets(routed, model)
            if config.models[model].is_auto(key)
            if not (key == "kv_cache_tokens" and _sizes_own_cache(config, model))
        ]
        self._least = budgets_of(config)
        for model, key in self._open:
            # The cache also bounds the length of an own engine's rows, so there it never falls below the default.
            if key == "micro_batch_tokens" or not config.models[model].sampling_engine.holds_weights:
                self._least = _changed(self._least, model, key, _CHOICES[key][0])

    def choose(self) -> dict[str, Budgets]:
        budgets = self._least
        for key, share in _STAGES:
            for model in [model for model, open_key in self._open if open_key == key]:
                larger = [value for value in self._useful(model, key) if value > getattr(budgets[model], key)]
                tries = [_changed(budgets, model, key, value) for value in larger]
                budgets = [budgets, *tries][bisect_left(tries, True, key=partial(self._overflows, model, share))]
        return budgets

    def _useful(self, model: str, key: str) -> list[int]:
        """The choices, up to the largest that can still be faster. That is never below the default on CPUs."""
        default = getattr(self._estimator.config.models[model], key)
        limit = 0 if key == "kv_cache_tokens" else math.inf
        for group_id, network in self._networks.items():
            for name in self._routed.calls[group_id] if group_id.model == model else ():
                method, rows = self._routed.graph.nodes[name].method_kind, self._estimator.rows[name]
                count = self._estimator.rows_at_once(name, network, max(self._routed.tasks[name]))
                if key == "kv_cache_tokens" and method is MethodKind.GENERATE:
                    # An evaluation may have more rows than a step.
                    limit = max(limit, 2 * count * (_row_tokens(rows) + 2 * network.state_tokens))
                elif key == "micro_batch_tokens" and method in PASSES and network.pp > 1:
                    tokens = network.passes(rows, count, _CHOICES[key][-1], 1)[1]
                    limit = min(limit, tokens / (_PASSES_PER_STAGE * network.pp))
        return [value for value in _CHOICES[key] if value <= max(limit, default)]

    def _overflows(self, model: str, share: float, budgets: dict[str, Budgets]) -> bool:
        """Whether some call on the devices of `model` grows by more than `share` of the memory that it had spare."""
        estimator, allocations = self._estimator, self._allocations
        for _, _, here in estimator.device_runs(allocations):
            if all(group_id.model != model for group_id in here):
                continue
            known = [group_id for group_id in here if group_id in self._networks]
            # Nothing is known of what a role of the user's needs, so it is left half of the GPU.
            usable = self._usable / (1 if len(known) == len(here) else 2)
            usable -= _OWN_ENGINE_BYTES * sum(self._networks[group_id].own_engine is not None for group_id in known)
            kept_least, kept = (
                sum(self._kept(group_id, each) for group_id in known) for each in (self._least, budgets)
            )
            for group_id in known:
                room = usable - estimator.resident(here, allocations, estimator.working(group_id)) - kept_least
                calls = zip(self._calls(group_id, self._least), self._calls(group_id, budgets), strict=True)
                for (least, margin), (size, _) in calls:
                    if margin * (size - least) + kept - kept_least > share * max(room - least, 0):
                        return True
        return False

    def _calls(self, group_id: GroupId, all_budgets: dict[str, Budgets]) -> Iterator[tuple[float, float]]:
        """The bytes of each of a group's calls when it fills its budgets, as an evaluation may, and their margin."""
        network, budgets = self._networks[group_id], all_budgets[group_id.model]
        for name in self._routed.calls[group_id]:
            method, rows = self._routed.graph.nodes[name].method_kind, self._estimator.rows[name]
            in_a_step = self._estimator.call_bytes(self._routed, name, network, budgets)
            if method is MethodKind.GENERATE:
                count = math.ceil(budgets.kv_cache_tokens / _row_tokens(rows))
                yield max(in_a_step, memory.sampling_bytes(network, rows, count, budgets)), 1.0
            elif method in PASSES:
                count = 4 * budgets.micro_batch_tokens  # at least 64 micro-batches
                full = memory.pass_bytes(network, _SHORT_ROWS, count, 1, budgets, method is MethodKind.TRAIN)
                yield max(in_a_step, full), _ACTIVATION_MARGIN

    def _kept(self, group_id: GroupId, budgets: dict[str, Budgets]) -> float:
        """Under staleness the built-in sampler keeps its cache while other calls run, and a hybrid's states too."""
        network, nodes = self._networks[group_id], self._routed.graph.nodes
        if network.own_engine or not any(nodes[name].sliced for name in self._routed.calls[group_id]):
            return 0.0
        return budgets[group_id.model].kv_cache_tokens * network.cache_bytes * (2 if network.state_tokens else 1)


def _sizes_own_cache(config: Config, model: str) -> bool:
    """Whether the model's `engine_args`, and not its budget, say how large its engine's cache is."""
    settings = config.models[model]
    engine = settings.sampling_engine
    return engine.holds_weights and engine_class(engine).cache_tokens(config, settings, 1, 1) is None


def _row_tokens(rows: RowShape) -> float:
    """What a row of the greatest length takes of the cache, with its share of its prompt."""
    return rows.prompts.most / rows.siblings + rows.completions.most


def _changed(budgets: dict[str, Budgets], model: str, key: str, value: int) -> dict[str, Budgets]:
    return budgets | {model: budgets[model]._replace(**{key: value})}  # type: ignore[arg-type]
