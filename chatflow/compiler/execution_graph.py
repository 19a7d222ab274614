"""The nodes that a run executes: the flow's, and around them evaluation, samples, saving and export."""

from collections.abc import Callable
from copy import copy

from chatflow.compiler import system_tasks
from chatflow.compiler.assignment import assign_calls
from chatflow.compiler.evaluation import plan_evaluation
from chatflow.compiler.preflight import JobSpec
from chatflow.compiler.sample_sources import sample_sources
from chatflow.config.schema import Config
from chatflow.flow.graph import Graph, Node
from chatflow.flow.role import Role
from chatflow.records.events import TaskKind
from chatflow.records.groups import GroupId
from chatflow.records.run_files import SAMPLES
from chatflow.roles.policy import Policy
from chatflow.storage.folder import Folder


class ExecutionGraph:
    """The traced flow, plus the nodes that the job adds: weight syncs, samples, evaluation, checkpoints and export.

    `config` is the one that the workers are sent, and `folder` is the run's.
    """

    def __init__(self, job: JobSpec, config: Config, folder: Folder) -> None:
        flow = job.graph
        sources = sample_sources(flow, config, job.roles)
        writers = [each.writer(folder / SAMPLES, config) for each in sources]
        written = list(dict.fromkeys(node.model for node in flow.nodes.values() if node.model and node.writes))
        trained = {node.model for node in flow.nodes.values() if node.writes and node.kind == "call"}
        exported = [name for name in written if name in trained and job.roles[name].export is not Role.export]

        self.sample_writers = list(zip(writers, sources, strict=True))
        self.restore = [_system_task(TaskKind.RESTORE, system_tasks.restore, name) for name in written]
        self.train = assign_calls([*flow.nodes.values(), *writers], config, job.roles, written)
        self.evaluation = plan_evaluation(job, config, folder, written)
        self.evaluate = self.evaluation.nodes
        self.save = [_system_task(TaskKind.SAVE, system_tasks.save, name) for name in written]
        self.export = [_system_task(TaskKind.EXPORT, system_tasks.export, name, folder) for name in exported]
        self.graph = Graph([*self.restore, *self.train, *self.evaluate, *self.save, *self.export])
        self.worker_groups = list(dict.fromkeys(group_id for node in self.train for group_id in node.access))
        self.stateful = {node.group for node in self.train if node.model and node.writes}
        """The worker groups whose models change, so that new workers for them lack the latest weights."""
        self.replicas_apart = {each for each in self.worker_groups if _only_samples(job.roles[each.model], each)}
        """The worker groups whose data-parallel replicas never talk to each other."""

    def only_evaluation(self) -> "ExecutionGraph":
        """The graph of a job that trains nothing. A rollout replica loads its model's first weights without a sync."""
        only = copy(self)
        only.evaluate = [node for node in self.evaluate if not node.updates_replica]
        only.sample_writers, only.restore, only.train, only.save, only.export = [], [], [], [], []
        only.graph, only.stateful = Graph(only.evaluate), set()
        only.worker_groups = list(dict.fromkeys(group_id for node in only.evaluate for group_id in node.access))
        return only


def _only_samples(role: type[Role], group_id: GroupId) -> bool:
    """Whether it is a rollout replica that runs the policy's own code. An override may use the mesh's collectives."""
    if group_id.method != Policy.generate.__name__ or not issubclass(role, Policy):
        return False
    used = Policy.generate, Policy.setup, Policy.load_weights, Policy.load_sync_state, Policy.offload, Policy.onload
    return all(getattr(role, method.__name__) is method for method in used)


def _system_task(kind: TaskKind, function: Callable[..., object], model: str, *args: object) -> Node:
    name, writes = f"{kind}:{model}", kind is TaskKind.RESTORE
    return Node(name, "system", model, function=function, args=args, writes=writes, owner=model, system_kind=kind)
