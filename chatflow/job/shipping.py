"""Makes a run's config and code usable on other nodes."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from chatflow.compiler.preflight import JobSpec
from chatflow.config.objects import is_in_memory
from chatflow.config.paths import job_directory
from chatflow.config.pickling import is_users_module, pickle_whole
from chatflow.config.placeholders import code_references
from chatflow.config.references import secrets_of
from chatflow.config.schema import Config, ReleasedDataConfig
from chatflow.config.source import load_object, module_name
from chatflow.flow.graph import Graph
from chatflow.job.code_digest import code_files, file_digest
from chatflow.job.code_origin import module_of
from chatflow.job.node_checks import check_node
from chatflow.job.shared_images import images_to_try
from chatflow.runtime.messages import Program
from chatflow.storage.folder import Folder


def portable(config: Config) -> Config:
    """`config` with its paths relative to the Ray job's working directory, which lies elsewhere on each node."""
    if (root := job_directory()) is None:
        return config

    def relative(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: item if key == "params" else relative(item) for key, item in value.items()}
        if isinstance(value, tuple):
            return tuple(map(relative, value))
        inside = isinstance(value, str) and value.startswith(f"{root}/")
        return f"./{value.removeprefix(f'{root}/')}" if inside else value

    moved = Config.model_validate(relative(config.model_dump())).with_vision_use(config.vision_use)
    if isinstance(config.data, ReleasedDataConfig):
        return moved.model_copy(update={"data": ReleasedDataConfig.of(moved.data)})
    return moved


def build_program(job: JobSpec, config: Config, graph: Graph, folder: Folder, token: str) -> Program:
    """What every worker is sent. `config` is the job's, with its paths as the workers must read them."""
    files, by_value = {}, []
    here, there = ((each.compute_flow or "").rpartition(":")[0] for each in (job.config, config))
    if here.endswith(".py"):
        files[module_name(Path(here))] = there
    elif job.config.compute_flow is None:
        functions = [job.flow, *(node.function for node in job.graph.nodes.values())]
        functions += [arg for node in job.graph.nodes.values() for arg in node.args if callable(arg)]
        by_value = sorted({name for each in functions if is_users_module(name := module_of(each))})
    places = zip(code_files(job.config), code_files(config), strict=True)
    code = {there: file_digest(Path(here)) for here, there in places}
    preamble = partial(check_node, folder, token, code, job.hub.pins, images_to_try(job))
    return Program(config, graph.nodes, preamble, files, by_value, secrets=secrets_of(job.config))


def with_objects(program: Program, job: JobSpec) -> Program:
    """`program` with the roles and reward functions that exist only in this process, for workers in others."""
    objects, by_value = {}, set(program.by_value)
    for key, reference in code_references(job.config, job.roles):
        if is_in_memory(reference):
            objects[reference] = load_object(reference, key)
            by_value.update(pickle_whole(objects[reference], key).by_value)
    return replace(program, objects=objects, by_value=sorted(by_value))
