"""Runs one recorded node again in this process, on one rank. It writes nothing to the run."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

from chatflow.compiler.checks.models import require_weights
from chatflow.compiler.execution_graph import ExecutionGraph
from chatflow.compiler.preflight import preflight
from chatflow.config.document import Key
from chatflow.config.references import require_values
from chatflow.config.schema import Config
from chatflow.config.source import load_object
from chatflow.flow.graph import MethodKind, Node
from chatflow.job.budgets import with_local_budgets
from chatflow.records.errors import Refused, suggest
from chatflow.records.groups import GroupId
from chatflow.runtime.local import LocalExecutor
from chatflow.runtime.messages import Program, RankOutput, Request
from chatflow.runtime.recordings import read_recordings, recorded_steps
from chatflow.schedule.placement import place
from chatflow.schedule.tasks import TaskId
from chatflow.storage.checkpoints import Checkpoint, Checkpoints
from chatflow.storage.folder import Folder


class Replay:
    """One recorded node of a run, ready to run again with the weights of the checkpoint before it."""

    def __init__(self, config: Config, run: Folder, name: str, step: int | None, *, debugging: bool) -> None:
        """Without a `step`, it takes the last one in which the node `name` was recorded."""
        self.step = _choose_step(run, name, step)
        self._recordings = read_recordings(run, self.step, name)
        self._job = preflight(_for_one_process(config, debugging), run=run)
        self._execution = ExecutionGraph(self._job, self._job.config, run)
        if name not in self._execution.graph.nodes:
            raise Refused(f"the flow no longer has {name}; replay with the flow that was recorded")
        self._node = node = self._execution.graph.nodes[name]
        if unknown := set(node.inputs) - self._recordings[0].inputs.keys():
            raise Refused(f"{name} now reads {', '.join(sorted(unknown))}, which was not recorded; record it again")
        require_values(config, partial(_reads, config, node))
        require_weights(config, [model for model in self._job.model_info if model == node.model])
        self._restore = next((each for each in self._execution.restore if each.model == node.model), None)
        self._checkpoint = (
            Checkpoints(run, config.checkpoint.keep).before(self.step, tensors=True) if self._restore else None
        )
        # A model that a fork has added is not in the checkpoint from which the fork began.
        self._is_saved = self._checkpoint is not None and node.model in self._checkpoint.models()

    @property
    def weights(self) -> str:
        """Which weights the call has, and whether the recorded one had the same."""
        node, checkpoint = self._node, self._checkpoint
        if node.model is None:
            return "It uses no weights."
        if self._restore is None:
            return f"{node.model} is frozen, so it has the weights that the recorded call had."
        has = f"{node.model} has " + (
            f"the checkpoint of step {checkpoint.step}" if checkpoint and self._is_saved else "its first weights"
        )
        if writers := self._writers_since(checkpoint):
            return f"{has}. The recorded call had later ones: {writers[0]} had run since."
        if self._job.config.schedule.max_staleness and not node.writes:
            return f"{has}. Under schedule.max_staleness, the recorded call may have had older ones."
        return f"{has}, as the recorded call had."

    @property
    def functions(self) -> list[Callable[..., Any]]:
        """Where a debugger should stop: in the loss, the reward functions, or else the op or method."""
        node = self._node
        if node.model:
            losses = [value for value in (*node.args, *node.kwargs.values()) if hasattr(value, "loss_spec")]
            return losses or [getattr(self._job.roles[node.model], str(node.method))]
        assert node.function
        entries = self._job.config.models[node.owner].functions if node.kind == "system" else ()
        named = [entry.function for entry in entries if ":" in entry.function and "://" not in entry.function]
        return [load_object(reference, node.name) for reference in named] or [node.function]

    def run(self) -> Iterator[RankOutput]:
        """The result of each chunk."""
        config, model = with_local_budgets(self._job, self._job.config), self._node.model
        placement = place(config, [GroupId(model)] if model else [], 1, one_rank=True)
        executor = LocalExecutor(Program(config, self._execution.graph.nodes, lambda: None), placement)

        def carry_out(request: Request, payloads: list[Any]) -> RankOutput:
            executor.submit(GroupId(model) if model else placement.op_workers[0], [(request, payloads)])
            ((_, (output,)),) = executor.wait(0)
            return output

        if model and config.models[model].routing_replay and self._node.method_kind is not MethodKind.GENERATE:
            logging.getLogger("chatflow").warning(
                "%s has routing_replay, and a recording lacks the sampler's choice, so its routers choose their "
                "experts afresh. The result may differ from the recorded call's.",
                model,
            )
        if self._restore and self._checkpoint and self._is_saved:
            task = TaskId(self._checkpoint.step, self._restore.name)
            carry_out(Request(task, [], [], {"folder": self._checkpoint.folder}), [])
        with closing(executor):
            for each in self._recordings:
                request = Request(each.task, each.mini_batches, list(each.inputs), {})
                yield carry_out(request, list(each.inputs.values()))

    def _writers_since(self, checkpoint: Checkpoint | None) -> list[str]:
        def writers(step: int, nodes: list[Node]) -> list[str]:
            own = [node for node in nodes if node.writes and node.model == self._node.model]
            return [f"{node.name} of step {step}" for node in own if node.when.includes(step)]

        flow = self._execution.train
        earlier = range(checkpoint.step + 1 if checkpoint else 1, self.step)
        before = flow[: [node.name for node in flow].index(self._node.name)]
        return [name for step in earlier for name in writers(step, flow)] + writers(self.step, before)


def _reads(config: Config, node: Node, key: Key) -> bool:
    """Whether replaying `node` needs the value at `key`, which may be masked or name a variable."""
    if key[0] == "params":
        return config.written[key].value in repr((node.args, node.kwargs))
    if key[:2] != ("models", node.owner):
        return False
    return key[2] == "functions" if node.model is None else key[2] in ("params", "deepspeed")


def _choose_step(run: Folder, name: str, step: int | None) -> int:
    recorded = recorded_steps(run)
    if not recorded:
        raise Refused(f"{run} holds no recordings; run with debug.record={name}")
    if name not in recorded:
        raise Refused(f'"{name}" was not recorded; {suggest(name, recorded)}')
    steps = recorded[name]
    if step is not None and step not in steps:
        raise Refused(f"--step: {name} was not recorded in step {step}; the last are {str(steps[-10:])[1:-1]}")
    return steps[-1] if step is None else step


def _for_one_process(config: Config, debugging: bool) -> Config:
    """Every method runs on its model, and nothing is tracked or recorded."""
    values = config.model_dump(exclude={"tracking", "debug"})
    for model in values["models"].values():
        model["calls"] = {}
        for entry in model["functions"] if debugging else ():
            # A debugger takes its time, and has one prompt, in this process.
            entry.update(timeout=None, concurrency=None, processes=None)
    return Config.model_validate(values)
