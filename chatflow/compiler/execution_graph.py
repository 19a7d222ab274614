"""The nodes that a run executes: the flow's, and around them evaluation, samples, saving and export."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from chatflow.compiler import system_tasks
from chatflow.compiler.flows import calls, origin, training_samplers
from chatflow.compiler.preflight import JobSpec
from chatflow.compiler.routing import has_functions, route
from chatflow.compiler.samples import record_samples
from chatflow.config.schema import Config
from chatflow.flow.graph import BATCH, EVAL, Graph, Node, Ref, When, replace_leaves
from chatflow.flow.role import Role
from chatflow.records.errors import Refused
from chatflow.roles.policy import Policy
from chatflow.roles.registry import BUILT_IN
from chatflow.storage.folder import Folder
from chatflow.tracking.metrics import SAMPLES


class ExecutionGraph:
    """`config` is the job's, as the workers must read it."""

    def __init__(self, job: JobSpec, config: Config, folder: Folder) -> None:
        flow = job.graph
        samplers = [node for node in training_samplers(flow) if config.models[node.model or ""].role in BUILT_IN]
        records = [_record_node(flow, config, node, samplers, folder / "samples") for node in samplers]
        saved = list(dict.fromkeys(node.model for node in flow.nodes.values() if node.model and node.writes))
        trained = {node.model for node in flow.nodes.values() if node.writes and node.kind == "call"}
        exported = [name for name in saved if name in trained and job.roles[name].export is not Role.export]

        # A subclass that has its own `generate` would not be asked for it in slices.
        pausing = [name for name in saved if getattr(job.roles[name], "generate", None) is Policy.generate]

        self.restore = [_system_task(system_tasks.restore, name, writes=True) for name in saved]
        self.train = route([*flow.nodes.values(), *records], config, saved, pausing)
        self.evaluate = route(_evaluation(flow, records, config), config, saved, pausing) if job.eval else []
        self.save = [_system_task(system_tasks.save, name) for name in saved]
        self.export = [_system_task(system_tasks.export, name, folder) for name in exported]
        self.graph = Graph([*self.restore, *self.train, *self.evaluate, *self.save, *self.export])
        self.worker_groups = list(dict.fromkeys(group_id for node in self.train for group_id in node.access))
        self.stateful = {node.model for node in self.train if node.model and node.writes}


def _system_task(function: Callable[..., object], model: str, *args: object, writes: bool = False) -> Node:
    return Node(f"{function.__name__}:{model}", "system", model, function=function, args=args, writes=writes)


def _record_node(flow: Graph, config: Config, sampler: Node, samplers: Sequence[Node], folder: Folder) -> Node:
    def reader(method: str, prefer: Callable[[Node], bool] = lambda _: True) -> Node | None:
        readers = [node for node in calls(flow, method) if origin(flow, node) is sampler and prefer(node)]
        return next((node for node in readers if sampler.when.within(node.when)), None)

    others = {node.name for node in samplers} - {sampler.name}
    returned = {
        name: ref
        for name, ref in flow.returned.items()
        if ref.node == sampler.name or others.isdisjoint([ref.node, *_origins(flow, ref.node)])
    }
    scorer = reader("score", lambda node: node.model == "reward") or reader("score")
    reward = returned.pop("reward", Ref(scorer.name) if scorer else None)
    if scorer and reward == Ref(scorer.name) and has_functions(scorer, config):
        returned["reward_parts"] = Ref(scorer.name, ("parts",))
    ref = reader("logprobs", lambda node: node.model == "ref") or reader(
        "logprobs", lambda node: config.models[node.model or ""].optimizer is None and node.model != sampler.model
    )
    suffix = "" if sampler is samplers[0] else f"-{sampler.name}"
    args = (Ref(sampler.name), reward, ref and Ref(ref.name), returned, folder, suffix)
    gate = tuple(node.name for node in flow.nodes.values() if node.kind == "keep")
    name = SAMPLES + sampler.name
    return Node(name, "system", function=record_samples, args=args, after=gate, when=sampler.when, lenient=True)


def _origins(flow: Graph, name: str) -> list[str]:
    return [source.name] if (source := origin(flow, flow.nodes[name])) else []


def _evaluation(flow: Graph, records: Sequence[Node], config: Config) -> list[Node]:
    """The calls that lead to the reward and KL, on held-out prompts. Without a reward, the flow's losses."""
    goals = [replace(node, args=(*node.args[:3], {}, None, "")) for node in records if node.args[1]]
    goals = goals or [node for node in calls(flow, "train") if config.models[node.model or ""].role in BUILT_IN]
    if not goals:
        raise Refused("data.eval: the flow has no reward and no loss to evaluate; remove the held-out data")
    upstream = flow.upstream([name for goal in goals for name in goal.inputs])
    for node in upstream:
        if node.writes:
            raise Refused(
                f"{node.where}: evaluation needs the result of {node.name}, which would change that model. "
                "Compute the reward with a method that only reads, or remove data.eval."
            )
    nodes = []
    for node in [*upstream, *goals]:
        args, kwargs = replace_leaves(
            (node.args, dict(node.kwargs)), Ref, lambda ref: replace(ref, node=EVAL + ref.node)
        )
        if (
            goals[0].kind == "system"
            and f"{SAMPLES}{node.name}" in {goal.name for goal in goals}
            and node.inputs == [BATCH]
        ):
            args, kwargs = args[:1], kwargs | {"n": config.eval.samples_per_prompt}
        changes = {"after": (), "when": When(), "evaluating": True, "writes": False}
        nodes.append(replace(node, name=EVAL + node.name, args=args, kwargs=kwargs, **changes))  # type: ignore[arg-type]
    return nodes
