"""Refuses on this machine what a cluster would refuse, before that cluster is built.

The cluster may have what this machine lacks: a hub's token, the files on a volume, or the packages in an image. Every
check that does not depend on those is still made.
"""

import glob
import math
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal

from huggingface_hub.errors import RevisionNotFoundError

from chatflow.compiler.checks import models
from chatflow.compiler.checks.graph import check_graph
from chatflow.compiler.checks.placement import check_calls, check_elastic_pools, check_placement
from chatflow.compiler.checks.sizes import check_sizes
from chatflow.compiler.execution_graph import ExecutionGraph
from chatflow.compiler.flows import find_flow
from chatflow.compiler.hub_models import pin_models
from chatflow.compiler.preflight import JobSpec, preflight
from chatflow.compiler.reward_data import check_reward_data
from chatflow.config.paths import input_paths
from chatflow.config.schema import Config
from chatflow.data.dataset import Dataset, read_rows
from chatflow.deploy.machines import all_worker_groups
from chatflow.flow.role import Role
from chatflow.flow.trace import trace_flow
from chatflow.models.info import ModelInfo, Shape, read_model_info
from chatflow.records.errors import Refused, SandboxFailed
from chatflow.records.groups import GroupId
from chatflow.roles.base import NetworkRole
from chatflow.roles.registry import role_class
from chatflow.schedule.placement import Placement, place, settings_of
from chatflow.storage.adapter_folder import find_adapter
from chatflow.storage.folder import Folder
from chatflow.storage.hub import model_folder
from chatflow.tokenization.template import check_variables
from chatflow.tracking.setup import check_tracking_folder

_SPLITS: tuple[Literal["train", "eval"], ...] = ("train", "eval")


@dataclass(frozen=True)
class CheckedJob:
    """What this machine could find out about a job that will run elsewhere."""

    config: Config
    placement: Placement
    model_info: Mapping[str, ModelInfo | None]  # of the Hugging Face networks; None for one that cannot be read here
    adapters: Collection[str]  # those of them that are adapters, to be merged into their bases
    job: JobSpec | None  # only if every check could be made
    warnings: list[str]


def check_job(config: Config, *, same_packages: bool) -> CheckedJob:
    """Makes every check that this machine can make, of a config that `with_devices` has returned.

    With `same_packages`, the job will run in this machine's Python environment, so a missing package is refused.
    """
    check_tracking_folder(config)
    try:
        folder = Folder(config.output_dir)  # this only parses a URI, and contacts no store
    except Refused as error:
        raise Refused(f"output_dir: {error}") from None
    # A tracker's client and its login are for the job's environment to supply.
    config = config.model_copy(update={"tracking": config.tracking.model_copy(update={"trackers": ()})})
    checks = _Checks(config, same_packages)
    model_info, datasets = checks.model_info(), checks.remote_data()
    if not checks.skipped:
        with checks.unless_lacking():
            job = preflight(config)
            worker_groups = ExecutionGraph(job, config, folder).worker_groups
            return CheckedJob(
                config, place(config, worker_groups, 1), job.model_info, checks.adapters, job, job.warnings
            )
    worker_groups = checks.without_all_inputs(model_info, datasets)
    reasons = "".join(f"\n  {reason}" for reason in dict.fromkeys(checks.skipped))
    warnings = [f"this machine lacks what some checks need, so the cluster may still refuse the run:{reasons}"]
    return CheckedJob(config, place(config, worker_groups, 1), model_info, checks.adapters, None, warnings)


def assumed_model(config: Config, size: int = 16) -> ModelInfo:
    """A stand-in for a model that cannot be read here: a Llama that every layout of the config can split.

    On GPUs it has the weights of `size` layers of an 8B model, and on CPUs a sixteenth of that.
    """
    layouts = [settings_of(config, group_id).parallel for group_id in all_worker_groups(config)]
    wider = 1 if size <= 80 else 2 if size <= 800 else 4  # as real models are, at 70B and at 405B
    heads, width = math.lcm(*(each.tp for each in layouts)), wider * (1024 if config.device == "cpu" else 4096)
    layers = max([size // wider**2, *(each.pp for each in layouts)])
    shape = Shape(layers, width, width, width // 4, width * 7 // 2, vocabulary=128256)
    if (experts := math.lcm(*(each.ep for each in layouts))) > 1:  # the same weights, as a mixture
        shape = replace(shape, experts=experts, mlp_width=max(shape.mlp_width // experts, 1))
    return ModelInfo("llama", None, None, (), True, False, shape, layers, heads, heads, stored_itemsize=2)


class _Checks:
    """The checks of a run's start, one by one, with a list of why some of them could not be made."""

    def __init__(self, config: Config, same_packages: bool) -> None:
        self._config, self._same_packages = config, same_packages
        self.adapters: list[str] = []
        paths = input_paths(config)
        self._absent = {
            key: path for key, path in paths.items() if not os.path.exists(path) and not glob.glob(path, recursive=True)
        }
        self.skipped = [f"{key}: {path} is not on this machine" for key, path in self._absent.items()]

    @contextmanager
    def unless_lacking(self, from_hub: bool = False) -> Iterator[None]:
        """Skips the rest of the block, and notes why, if it is refused for something that only this machine lacks."""
        try:
            yield
        except Refused as error:
            causes = list(_causes(error))
            if not (any(map(self._lacks_package, causes)) or (from_hub and _is_out_of_reach(causes))):
                raise
            module = next((cause.name for cause in causes if isinstance(cause, ModuleNotFoundError)), None)
            key, _, reason = str(error).partition(": ")
            self.skipped.append(
                f"{key}: " + (f"this machine has no module {module}" if module else reason.splitlines()[0])
            )

    def _lacks_package(self, error: BaseException) -> bool:
        missing = isinstance(error, ModuleNotFoundError) and str(error.name).partition(".")[0] != "chatflow"
        return (missing and not self._same_packages) or isinstance(error, SandboxFailed)  # a node's kernel may differ

    def _has(self, key: str) -> bool:
        """Whether the inputs at `key`, or below it, are here."""
        return not any(f"{absent}.".startswith(f"{key}.") for absent in self._absent)

    def _roles(self) -> dict[str, type[Role]]:
        roles = {}
        for name, model in self._config.models.items():
            if self._has(f"models.{name}.role"):
                with self.unless_lacking():
                    roles[name] = role_class(name, model)
        return roles

    def model_info(self) -> dict[str, ModelInfo | None]:
        found: dict[str, ModelInfo | None] = {}
        roles = self._roles()
        for name, model in self._config.models.items():
            if model.path and issubclass(roles.get(name, NetworkRole), NetworkRole):
                found[name] = None
                if self._has(key := f"models.{name}.path"):
                    found[name] = self._read_model(name, key)
        return found

    def _read_model(self, name: str, key: str) -> ModelInfo | None:
        folder = None
        with self.unless_lacking(from_hub=True):
            self._config = pin_models(self._config, {name: NetworkRole}, lambda: None)[0]
            folder = model_folder(self._config.models[name])
        if folder:
            self.adapters += [name] if find_adapter(folder) else []
            with self.unless_lacking():
                return read_model_info(folder, key)
        return None

    def remote_data(self) -> dict[str, Dataset | None]:
        """Reads the splits that need the hub. One that is out of reach or not on this machine is None.

        Local files are left out, since `preflight` reads them.
        """
        data, found = self._config.data, dict[str, Dataset | None]()
        for split in _SPLITS:
            if not self._has(f"data.{split}"):
                found[split] = None
            elif not all(os.path.isabs(source.path) for source in getattr(data, split) or ()):
                found[split] = None
                with self.unless_lacking(from_hub=True):
                    found[split] = read_rows(data, split)
        return found

    def without_all_inputs(
        self, model_info: Mapping[str, ModelInfo | None], remote_data: Mapping[str, Dataset | None]
    ) -> list[GroupId]:
        """Makes those of `preflight`'s checks whose inputs are here, and gives the worker groups that may start."""
        config, roles = self._config, self._roles()
        check_variables(config.data.chat_template_kwargs, "data.chat_template_kwargs")
        for name, role in roles.items():
            unread = name in model_info and not model_info[name]
            with self.unless_lacking(from_hub=unread):  # LoRA's targets are looked up in the model
                models.check_settings(config, name, role)
            if info := model_info.get(name):
                with self.unless_lacking():
                    models.check_network(name, config.models[name], role, info)
        data = dict(remote_data)
        for split in _SPLITS:
            if split not in data and getattr(config.data, split):
                with self.unless_lacking():
                    data[split] = read_rows(config.data, split)

        used = list(config.models)
        if self._has("compute_flow") and len(roles) == len(config.models):
            with self.unless_lacking():
                train = data.get("train")
                traced = {name: (role, config.models[name]) for name, role in roles.items()}
                columns = (*train.columns, "prompt_index") if train else None
                graph = trace_flow(find_flow(config.compute_flow), traced, config.params, columns)
                used = list(dict.fromkeys(each.model for node in graph.nodes.values() for each in node.access))
                # Where the data is not here, it is taken to have every column that the flow reads.
                read = [str(ref.path[0]) for node in graph.nodes.values() for ref in node.refs if ref.path]
                read += [str(ref.path[0]) for ref in graph.returned.values() if ref.path]
                check_graph(config, graph, roles, train.columns if train else read)
                check_sizes(config, graph)
                check_calls(config, graph, {name: roles[name] for name in used})
                scoring = [name for name in used if self._has(f"models.{name}.functions")]
                check_reward_data(config, graph, scoring, filter(None, data.values()))

        worker_groups = [group_id for group_id in all_worker_groups(config) if group_id.model in used]
        known = {name: info or assumed_model(config) for name, info in model_info.items()}
        check_placement(config, worker_groups, known, None)
        check_elastic_pools(config)
        return worker_groups


def _is_out_of_reach(causes: Sequence[BaseException]) -> bool:
    """Whether the hub did not answer or did not let this machine in. To a stranger, a private model does not exist."""
    if any(isinstance(cause, RevisionNotFoundError) for cause in causes):
        return False
    return any(isinstance(each, OSError) or type(each).__module__.startswith("httpx") for each in causes)


def _causes(error: BaseException) -> Iterator[BaseException]:
    while cause := error.__cause__ or error.__context__:
        yield (error := cause)
