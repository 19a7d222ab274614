"""Says how many cores and how much memory and disk each of a job's machines needs."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from chatflow.compiler.preflight import JobSpec
from chatflow.config.addresses import is_uri
from chatflow.deploy.checks import CheckedJob, assumed_model
from chatflow.deploy.machines import GIB, Machine, in_pool
from chatflow.models.info import ModelInfo
from chatflow.planner import hosts, memory
from chatflow.planner.devices import DATA_SHEETS, GB, Cluster
from chatflow.planner.estimator import Estimator
from chatflow.planner.from_job import allocate, budgeted, lacking, workload_of
from chatflow.planner.network import NetworkShare
from chatflow.records.groups import GroupId
from chatflow.schedule.placement import WorkerGroupSpec, own_engine, place, settings_of
from chatflow.schedule.shrinking import smallest
from chatflow.storage.hub import is_hub_name

_MARGIN = 1.25  # on the planner's estimates. Ray ends a worker once 95% of its node's memory is in use
_RAY_BYTES = 2 * GIB  # a raylet and its agents
_LOG_BYTES = 10 * GIB  # Ray's logs and spilled objects, and compilers' caches
_DATA_BYTES = 10 * GIB  # the driver's copy of a hub dataset, and its rows
_ASSUMED_GPU_BYTES = 80 * GB
_LARGEST = 5000  # the largest `size` of an assumed model, which is about a trillion weights


class Sizing:
    """The planner's estimates for one job, added up for each machine."""

    def __init__(self, checked: CheckedJob) -> None:
        self._config, self._placement, self._adapters = checked.config, checked.placement, checked.adapters
        self._on_gpu = checked.config.device == "cuda"
        self._specs = [spec for spec in checked.placement.worker_groups.values() if spec.pool]
        self._known = {name: info for name, info in checked.model_info.items() if info}
        self._unknown = [name for name in checked.model_info if name not in self._known]
        # Where the flow could not be traced, only the models with an optimizer are taken to be saved.
        self._written = (
            {node.model for node in checked.job.graph.nodes.values() if node.writes} if checked.job else set()
        )
        self._cpu_peaks: dict[GroupId, float] = {}
        self.warnings: list[str] = []
        self._networks = self._networks_with(assumed := self._largest_assumed_model())
        if unknown := [name for name in self._unknown if GroupId(name) in self._networks]:
            limit = ", the most that GPUs of 80 GB could hold in this layout" * self._on_gpu
            self.warnings.append(
                f"memory and disk are sized as if {' and '.join(unknown)} had {assumed.shape.parameters() / GB:.1f}B "
                f"weights{limit}. For the real sizes, print this where the models can be read, as with HF_TOKEN set"
            )
        if job := checked.job:
            self._estimate_peaks(job)
        self._shrunk: Sizing | None = None  # fewer ranks each hold more of a sharded model
        if (config := smallest(checked.config)).pools != checked.config.pools:
            placement = place(config, [spec.id for spec in self._placement.worker_groups.values() if spec.model], 1)
            self._shrunk = Sizing(
                replace(checked, config=config, placement=placement, job=job and replace(job, config=config))
            )
            if not self.warnings:
                self.warnings += [f"with its pools at their min_devices, {each}" for each in self._shrunk.warnings]

    def head(self) -> Machine:
        """What the head needs, for the driver, Ray's own servers and the workers that have no device."""
        workers = len(self._placement.worker_groups) - len(self._specs)
        ranks = sum(len(spec.slots) for spec in self._specs)
        store = 2 + ranks // 64  # every payload goes to an op worker, which writes the samples
        disk = math.ceil((_LOG_BYTES + _DATA_BYTES) / GIB)
        return Machine(0, 2 + workers, 6 + 2 * workers + store + ranks // 64, store, disk)

    def worker(self, pool: str, devices: int) -> Machine:
        """What each of a pool's machines needs if it has so many `devices`, which is what the fullest one needs."""
        specs = in_pool(self._placement, pool)
        counts = [Counter(slot // devices for slot in spec.slots) for spec in specs]
        kinds = {tuple(count[index] for count in counts) for index in range(self._placement.pools[pool] // devices)}
        machines = [self._machine(devices, list(zip(specs, kind, strict=True))) for kind in kinds]
        if self._shrunk:
            machines.append(self._shrunk.worker(pool, min(devices, self._shrunk._placement.pools[pool])))
        return Machine(*map(max, zip(*machines, strict=True)))

    def checkpoint_bytes(self) -> float:
        """The size of a checkpoint: the trained weights in float32, with AdamW's two moments."""
        return sum(12 * network.trained_in_stage * network.tp * network.pp for network in self._networks.values())

    def _estimate_peaks(self, job: JobSpec) -> None:
        """On CPUs, notes each worker group's peak memory. On GPUs, warns of a job that no known GPU could hold."""
        name = max(DATA_SHEETS, key=lambda name: DATA_SHEETS[name].memory_gb)
        estimator = Estimator(workload_of(job), Cluster(name, self._on_gpu, DATA_SHEETS[name].memory_gb * GB))
        at = budgeted(allocate(job, 1), estimator)
        loads = estimator.loads(at.allocations, at.budgets)
        if not self._on_gpu:
            self._cpu_peaks = {group_id: size for load in loads for group_id, size in load.worker_groups.items()}
        elif short := lacking(estimator, loads, at.devices):
            self.warnings.append(f"this run would not fit even on {name} GPUs: {short}; try chatflow plan")

    def _machine(self, devices: int, ranks: Sequence[tuple[WorkerGroupSpec, int]]) -> Machine:
        """`ranks` says how many ranks of each worker group the machine has."""
        specs = [spec for spec, count in ranks if count]
        # Any machine of the pool may get rank 0, which writes the export.
        trained = [net for spec in specs if (net := self._networks.get(spec.id)) and net.trained]
        exports = [4 * network.parameters for network in trained]
        held = sum(count * (self._rank_bytes(spec) + self._host_copy_bytes(spec)) for spec, count in ranks)
        held += sum(min(2 * size, hosts.EXPORT_BYTES) for size in exports)
        store = max(devices // 2, 1)
        staged = sum(exports) if is_uri(self._config.output_dir) else 0
        disk = _MARGIN * (self._model_files(specs) + staged) + _LOG_BYTES
        cores = 2 * devices
        if self._on_gpu:  # colocated ranks take turns, but NCCL and an engine keep threads of their own
            cores = max(4 * devices, sum(count for _, count in ranks))
        memory_gib = math.ceil((_MARGIN * held + _RAY_BYTES) / GIB) + store
        return Machine(devices, cores, memory_gib, store, math.ceil(disk / GIB))

    def _host_copy_bytes(self, spec: WorkerGroupSpec) -> float:
        network = self._networks.get(spec.id)
        if not (network and self._config.checkpoint.every) or spec.id.method:
            return 0
        return hosts.host_copy_bytes(network) if network.trained or spec.id.model in self._written else 0

    def _rank_bytes(self, spec: WorkerGroupSpec) -> float:
        network = self._networks.get(spec.id)
        if self._on_gpu:
            shared = any(
                other.id != spec.id and set(other.slots) & set(spec.slots)
                for other in in_pool(self._placement, str(spec.pool))
            )
            return hosts.host_bytes(network, spec.offloads and shared)
        if network and spec.id in self._cpu_peaks:
            return self._cpu_peaks[spec.id]
        # Without the data's lengths, a call is taken to need as much again as the model holds.
        return 2 * GIB + (2 * memory.held_bytes(network) if network else 0)

    def _model_files(self, specs: Sequence[WorkerGroupSpec]) -> float:
        """Each machine downloads a hub model whole, and writes a copy of a model into which it merges an adapter."""
        sizes: dict[str, float] = {}
        for spec in specs:
            if (network := self._networks.get(spec.id)) and (path := network.settings.path):
                merged = spec.id.model in self._adapters
                downloaded = merged or is_hub_name(path)
                sizes[path] = network.parameters * (downloaded * network.model_info.stored_itemsize + merged * 4)
        return sum(sizes.values())

    def _networks_with(self, assumed: ModelInfo) -> dict[GroupId, NetworkShare]:
        model_info: Mapping[str, ModelInfo] = dict.fromkeys(self._unknown, assumed) | self._known
        networks = {}
        for spec in self._specs:
            if info := model_info.get(spec.id.model):
                settings, engine = settings_of(self._config, spec.id), own_engine(self._config, spec.id)
                layout = spec.replicas, spec.tp, spec.pp, settings.parallel.zero, spec.cp, spec.ep
                # The head over the vocabulary is counted for every model that could have one in its files.
                networks[spec.id] = NetworkShare(info, settings, self._on_gpu, info.is_causal, engine, *layout)
        return networks

    def _largest_assumed_model(self) -> ModelInfo:
        """A stand-in for all models that cannot be read here. On GPUs, it is the largest that their layouts fit."""
        if not (self._on_gpu and self._unknown):
            return assumed_model(self._config)

        def overflows(model_size: int) -> bool:
            networks = self._networks_with(assumed_model(self._config, model_size))
            staying, working = dict[str, float](), dict[str, float]()
            for spec in self._specs:
                size = memory.held_bytes(networks[spec.id]) if spec.id in networks else 0
                for device in spec.devices:
                    if spec.offloads:
                        working[device] = max(working.get(device, 0), size)
                    else:
                        staying[device] = staying.get(device, 0) + size
            return any(staying.get(each, 0) + working.get(each, 0) > _ASSUMED_GPU_BYTES for each in staying | working)

        return assumed_model(self._config, max(bisect_left(range(1, _LARGEST), True, key=overflows), 1))
