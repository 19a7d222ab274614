"""Hands the planner a checked config's work, and turns what it finds into a prediction and a config."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

from chatflow.compiler.preflight import JobSpec, preflight
from chatflow.config.load import load_config
from chatflow.config.schema import Config
from chatflow.planner import calibration
from chatflow.planner.allocations import configured
from chatflow.planner.devices import Cluster, Speeds, data_sheet
from chatflow.planner.estimator import Estimator, Load
from chatflow.planner.from_job import AllocatedJob, allocate, budgeted, lacking, workload_of
from chatflow.planner.local import local_speeds, this_machine
from chatflow.planner.search import Search, smallest_cluster
from chatflow.planner.workload import Workload
from chatflow.records.errors import Refused
from chatflow.records.events import TaskEvent
from chatflow.runtime.allocator import BOUNDED_CACHES, TUNABLES
from chatflow.runtime.cores import usable_cores
from chatflow.schedule.placement import splits_tensor_group
from chatflow.storage.folder import Folder

_NODE = 8  # devices, unless told otherwise


@dataclass(frozen=True)
class Prediction:
    """What the planner expects of one placement: its time a step, its timeline and its memory."""

    config: Config
    at: AllocatedJob  # the placement
    estimator: Estimator
    step_seconds: float
    events: list[TaskEvent]
    loads: list[Load]
    lacks: str | None  # why it does not fit


@dataclass(frozen=True)
class PlanResult:
    """The answer of `chatflow plan`."""

    best: Prediction
    baseline_seconds: float | None  # None if no placement fits that has every model on all devices
    tried: int
    exhaustive: bool
    timed_out: bool


class Planning:
    """The planning of one job on one cluster. With `profile`, a local device is measured again."""

    def __init__(
        self, job: JobSpec, device: str, nodes: int | None, per_node: int | None, profile: bool = False
    ) -> None:
        self._job, self._sized, config = job, bool(nodes or per_node), job.config
        self._scales: Mapping[str, float] = {}
        self.workload = self._uncalibrated = workload_of(job)
        pooled = sum(pool.devices for pool in config.pools.values())
        if device == "local":
            cluster, cores = this_machine(config.device != "cpu"), usable_cores()
            env = BOUNDED_CACHES | ({} if cluster.on_gpu else {"GLIBC_TUNABLES": TUNABLES})
            self._speeds: Callable[[Cluster], Speeds] = cache(lambda each: local_speeds(each, cores, env, profile))
            usual = cluster.per_node if cluster.on_gpu else min(cores, _NODE)
            self.cluster = replace(cluster, nodes=nodes or 1, per_node=per_node or usual)
        else:
            sheet = data_sheet(device)
            self._speeds = lambda _: sheet.speeds()
            per_node = per_node or (_NODE if nodes else min(pooled or _NODE, _NODE))
            self.cluster = Cluster(device, True, sheet.memory_gb * 1e9, nodes or -(-pooled // per_node) or 1, per_node)
        if config.device == ("cpu" if self.cluster.on_gpu else "cuda"):
            kind = "is a GPU" if self.cluster.on_gpu else "has no GPU"
            raise Refused(f"--device: {device} {kind}, and the config has device: {config.device}; change either")

    def calibrate(self, run: str) -> dict[str, float]:
        """Scales each call's estimate to that run's time, and takes its completion lengths. Gives its step times."""
        folder = Folder(run)
        measured = calibration.measure_run(folder)
        if not folder.is_local:
            raise Refused(f"--calibrate: {folder} is not on this machine; copy it here, without its checkpoints")
        earlier = preflight(load_config(str(folder / "config.yaml"), needs_secrets=False), run=folder)
        if strangers := set(earlier.graph.nodes) ^ set(self._job.graph.nodes):
            raise Refused(f"--calibrate: only one of the two flows has {min(strangers)}; name a run of the same flow")
        workload = workload_of(earlier, measured.completions)
        at = allocate(earlier, max(len(measured.devices), 1))
        placed = {str(device) for each in at.allocations.values() for device in at.devices[each.start : each.stop]}
        if absent := placed - measured.devices:
            raise Refused(f"--calibrate: {folder} never used the device {min(absent)}; name a run without --local")
        cluster = self._holding(len(at.devices))
        at = budgeted(at, Estimator(workload_of(earlier), cluster))  # the run chose before it sampled
        before = _predict(earlier.config, at, self._estimator(workload, cluster))
        self._scales = calibration.scales(before.estimator, at.allocations, at.budgets, measured)
        after = _predict(earlier.config, at, self._estimator(workload, cluster))
        self.workload = workload_of(self._job, measured.completions)
        seconds = {
            "measured": measured.step_seconds,
            "uncalibrated": before.step_seconds,
            "calibrated": after.step_seconds,
        }
        lengths = measured.completions.get("")
        report = {f"{name}_step_seconds": value for name, value in seconds.items()}
        return report | ({"completion_tokens": sum(lengths) / len(lengths)} if lengths else {})

    def as_is(self) -> Prediction:
        at = self._own(self.cluster)
        cluster = self._holding(len(at.devices))
        at = budgeted(at, Estimator(self._uncalibrated, cluster))
        return _predict(self._job.config, at, self._estimator(self.workload, cluster))

    def _own(self, cluster: Cluster) -> AllocatedJob:
        at = allocate(self._job, cluster.size if cluster.on_gpu else 1)
        if len(at.devices) > cluster.size and (cluster.on_gpu or self._sized):
            raise Refused(
                f"pools: they hold {len(at.devices)} devices, and the cluster has {cluster.size}; "
                "raise --nodes or --devices-per-node"
            )
        for group_id, allocation in at.allocations.items():
            nodes = [device // cluster.per_node for device in range(allocation.start, allocation.stop)]
            if cluster.on_gpu and splits_tensor_group(nodes, allocation.tp):
                raise Refused(
                    f"{group_id.config_key}: a tensor group of {allocation.tp} would span nodes of "
                    f"{cluster.per_node} devices; choose a tp that divides those"
                )
        return at

    def predict(self, seconds: float) -> PlanResult:
        """The config's own placement, beside the baseline."""
        own = self.as_is()
        search = Search(own.estimator, own.config.seed)
        search.colocate(seconds)
        return _outcome(own, [search])

    def search(self, seconds: float) -> PlanResult:
        """Fewer CPU devices have more cores each, so every even division of a node is searched."""
        cluster, config = self.cluster, self._job.config
        counts = [n for n in range(1, cluster.per_node + 1) if not cluster.per_node % n]
        clusters = [cluster] if cluster.on_gpu else [replace(cluster, per_node=count) for count in counts]
        estimators = [self._estimator(self.workload, each) for each in clusters]
        searches = [Search(estimator, config.seed) for estimator in estimators]
        for search, each in zip(searches, clusters, strict=True):
            with suppress(Refused):  # the config's own placement may be one for another cluster
                search.consider(self._own(each).allocations)
            search.run(seconds / max(len(searches) - 1, 1))  # one device leaves next to no choice
        search, estimator = min(zip(searches, estimators, strict=True), key=lambda pair: pair[0].best.cost)
        size = estimator.cluster.size
        planned = configured(config, search.best.allocations, search.best.budgets, size)
        planned = planned.model_copy(update={"device": "cuda"} if cluster.on_gpu else {})
        best = _predict(planned, allocate(replace(self._job, config=planned), size), estimator)
        if best.lacks:
            raise Refused(f"no placement fits: at best, {best.lacks}. {self._way_out()}")
        return _outcome(best, searches)

    def _way_out(self) -> str:
        smaller = "a smaller model, lora, or shorter sequences"
        if not self.cluster.on_gpu:
            return f"Use a machine with that much memory, or {smaller}."
        if larger := smallest_cluster(self.workload, self.cluster):
            flags = f"--nodes {larger.nodes} --devices-per-node {larger.per_node}"
            return f"The smallest cluster on which one was found has {larger.size} devices: {flags}."
        return f"More of these devices would not help; use larger ones, or {smaller}."

    def _holding(self, devices: int) -> Cluster:
        """The cluster of a run with so many devices. On CPUs they share all of a node's cores between them."""
        cluster = self.cluster
        if cluster.on_gpu:
            return replace(cluster, nodes=max(cluster.nodes, -(-devices // cluster.per_node)))
        return replace(cluster, per_node=max(-(-devices // cluster.nodes), 1))

    def _estimator(self, workload: Workload, cluster: Cluster) -> Estimator:
        return Estimator(workload, cluster, self._speeds(cluster), self._scales)


def _predict(config: Config, at: AllocatedJob, estimator: Estimator) -> Prediction:
    seconds, events = estimator.simulate(at.allocations, estimator.durations(at.allocations, at.budgets), at.devices)
    loads = estimator.loads(at.allocations, at.budgets)
    return Prediction(config, at, estimator, seconds, events, loads, lacking(estimator, loads, at.devices))


def _outcome(best: Prediction, searches: Sequence[Search]) -> PlanResult:
    baseline = min((each.colocated.cost for each in searches if each.colocated.fits), default=None)
    exhaustive, late = all(each.exhaustive for each in searches), any(each.timed_out for each in searches)
    return PlanResult(best, baseline, sum(each.tried for each in searches), exhaustive, late)
