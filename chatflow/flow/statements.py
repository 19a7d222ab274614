"""What a flow can say besides calls: `after`, `when`, `sync` and `keep_groups`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from chatflow.flow.graph import Node, When
from chatflow.flow.placeholder import FlowError, Placeholder
from chatflow.flow.trace import ModelProxy, Trace, active_trace


def _require_trace(name: str) -> Trace:
    trace = active_trace()
    if trace is None:
        raise FlowError(f"cf.{name} belongs in a compute_flow function")
    return trace


@contextmanager
def after(*results: Any) -> Iterator[None]:
    """Calls inside the block start only once `results` exist. Blocks nest."""
    trace = _require_trace("after")
    if not results or not all(isinstance(result, Placeholder) for result in results):
        raise FlowError("cf.after takes the results of calls or ops, as in `with cf.after(score):`")
    outer = trace.after
    trace.after = (*outer, *(result._ref.node for result in results))
    try:
        yield
    finally:
        trace.after = outer


@contextmanager
def when(*, every: int = 1, start: int = 1) -> Iterator[None]:
    """Calls inside the block run only in steps that are a multiple of `every`, from step `start` on."""
    trace = _require_trace("when")
    if type(every) is not int or type(start) is not int or every < 1 or start < 0:
        raise FlowError("cf.when takes whole numbers: every= from 1, and start= from 0")
    outer = trace.when
    trace.when = When(math.lcm(outer.every, every), max(outer.start, start))
    try:
        yield
    finally:
        trace.when = outer


def sync(source: Any, target: Any, *, mix: float = 1.0) -> Any:
    """Sets the weights of `target` to `(1 - mix) * target + mix * source`. Both are policies of one shape.

    with cf.when(every=100):
        cf.sync(models.actor, models.ref)
    """
    trace = _require_trace("sync")
    if not all(isinstance(model, ModelProxy) for model in (source, target)):
        raise FlowError("cf.sync takes two policies, as in cf.sync(models.actor, models.ref)")
    if source is target or target._config.lora:
        raise FlowError("the target of cf.sync must be another model than its source, and one without lora")
    if type(mix) not in (int, float) or not 0 < mix <= 1:
        raise FlowError(f"mix must be a number above 0 and up to 1, not {mix!r}")
    name = target._name
    return Placeholder(trace.add(Node(f"{name}.sync", "sync", name, args=(mix,), writes=True, source=source._name)))


def keep_groups(passes: Any, *, max_rounds: int = 10) -> None:
    """Keeps the groups in which every row `passes`, and fills the step up again with new prompts.

    The calls before this are repeated, on `data.prompts_per_step` new prompts a round, until that many
    groups have passed or `max_rounds` rounds have run. The calls after it see only the groups that were kept.
    """
    trace = _require_trace("keep_groups")
    if not isinstance(passes, Placeholder) or type(max_rounds) is not int or max_rounds < 1:
        raise FlowError("cf.keep_groups takes a result that is true or false for each row, and max_rounds from 1")
    if trace.gate or trace.when != When():
        raise FlowError("a flow may have one cf.keep_groups, outside any `with cf.when(...)`")
    for node in trace.nodes.values():
        if node.writes or (node.inputs and node.scope == "batch"):
            why = "changes a model" if node.writes else "needs the whole batch"
            raise FlowError(f"{node.name} {why}, so it cannot be repeated; move it after cf.keep_groups")
    node = Node("keep_groups", "keep", args=(passes, max_rounds))
    trace.gate = (trace.add(node, after=tuple(trace.nodes)).node,)
