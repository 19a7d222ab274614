"""Checks all that can be checked without Ray or weights, and traces the flow."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from chatflow.compiler.checks import models
from chatflow.compiler.checks.agents import check_agents
from chatflow.compiler.checks.engines import check_engines
from chatflow.compiler.checks.evaluation import check_evaluation
from chatflow.compiler.checks.graph import check_graph
from chatflow.compiler.checks.images import with_checked_images
from chatflow.compiler.checks.model_files import file_warnings
from chatflow.compiler.checks.placement import check_calls, check_elastic_pools, check_placement
from chatflow.compiler.checks.plausibility import implausible_settings
from chatflow.compiler.checks.sizes import check_sizes
from chatflow.compiler.checks.vision import vision_warnings, with_used_towers, with_vision_use
from chatflow.compiler.epochs import epoch_warnings, with_steps
from chatflow.compiler.flows import Flow, built_in_flows, find_flow
from chatflow.compiler.hub_models import HubModels, pin_models
from chatflow.compiler.prompt_limit import with_prompt_limit
from chatflow.compiler.released_runs import as_released, trace_as_released
from chatflow.compiler.reward_data import check_reward_data
from chatflow.compiler.splits import DataSplit, check_split
from chatflow.compiler.stopping import check_stopping
from chatflow.config.schema import Config
from chatflow.data.dataset import Dataset, read_rows
from chatflow.flow.graph import Graph
from chatflow.flow.parameters import check_params
from chatflow.flow.role import Role
from chatflow.flow.trace import trace_flow
from chatflow.models.info import ModelInfo, read_model_info
from chatflow.records.errors import Refused, suggest
from chatflow.records.groups import GroupId
from chatflow.roles.base import NetworkRole
from chatflow.roles.registry import role_class
from chatflow.storage.folder import Folder
from chatflow.storage.hub import model_folder
from chatflow.tokenization.template import check_variables
from chatflow.tokenization.tokenizer import Tokenizer
from chatflow.tracking.setup import check_trackers


@dataclass(frozen=True)
class JobSpec:
    """A job that has passed every check that needs neither Ray nor weights: its config, flow, models and data."""

    config: Config  # with the steps, the prompt limit and the hub models' commits filled in
    flow: Flow
    params: Mapping[str, Any]  # with the flow's defaults
    graph: Graph
    roles: Mapping[str, type[Role]]  # of the models that the flow calls
    model_info: Mapping[str, ModelInfo]  # of those that are Hugging Face networks
    tokenizers: Mapping[str, Tokenizer]  # of the same
    train: DataSplit
    eval: DataSplit | None
    warnings: list[str]
    hub: HubModels


def preflight(
    config: Config, flow: Flow | None = None, run: Folder | None = None, *, to_run: bool = False, trains: bool = True
) -> JobSpec:
    """`run` is the folder of the config's stored run, if that is not its `output_dir`.

    `to_run` says that the job is about to start from this machine. Only then is an `output_dir` on an object store
    asked for the commits of its hub models, and only then does a lack of GPUs here refuse anything. Unless
    the job `trains`, its sampling engines need not be able to take new weights.
    """

    def stored_run() -> Folder | None:
        return run or (Folder(config.output_dir) if to_run or "://" not in config.output_dir else None)

    try:
        return _checked(config, flow, None, stored_run, to_run, trains)
    except Refused as error:
        if (released := as_released(config, run or config.output_dir)) is None:
            raise
        warning = (
            "the first release began this run, on data that is now refused, so its rows are still read and encoded "
            f"as that release did. A new run would be refused: {error}"
        )
    job = _checked(released[0], flow, released[1], stored_run, to_run, trains)
    return replace(job, warnings=[warning, *job.warnings])


def _checked(
    config: Config,
    flow: Flow | None,
    released_train: Dataset | None,
    run: Callable[[], Folder | None],
    to_run: bool,
    trains: bool,
) -> JobSpec:
    check_trackers(config)
    check_variables(config.data.chat_template_kwargs, "data.chat_template_kwargs")
    roles = {name: (role_class(name, model), model) for name, model in config.models.items()}
    for name, (role, _) in roles.items():
        models.check_settings(config, name, role)
    if flow is None and config.compute_flow in built_in_flows():
        # Its mistakes need not wait for the data. A user's flow is promised to run only once.
        check_sizes(config, trace_flow(find_flow(config.compute_flow), roles, config.params))
    train = released_train or read_rows(config.data, "train")
    held_out = read_rows(config.data, "eval") if config.data.eval else None
    datasets = [train, held_out] if held_out else [train]

    flow = flow or find_flow(config.compute_flow)
    trace, columns = partial(trace_flow, flow, roles, config.params), (*train.columns, "prompt_index")
    graph = trace_as_released(trace, columns) if released_train else trace(columns)
    used = {group_id.model: roles[group_id.model][0] for node in graph.nodes.values() for group_id in node.access}
    check_graph(config, graph, used, train.columns)
    check_sizes(config, graph, [len(rows) for rows in held_out.source_rows] if held_out else ())
    _check_recorded(config, graph)
    reward_warnings = check_reward_data(config, graph, used, datasets)

    config, hub, hub_warnings = pin_models(config, used, run)
    networks = [name for name in used if issubclass(used[name], NetworkRole) and config.models[name].path]
    paths = {name: model_folder(config.models[name]) for name in networks}
    model_info = {name: read_model_info(path, f"models.{name}.path") for name, path in paths.items()}
    for name in model_info:
        models.check_network(name, config.models[name], used[name], model_info[name])
    datasets = with_checked_images(datasets, config, graph, used, model_info)
    has_images = any(dataset.has_images for dataset in datasets)
    config = with_vision_use(config, graph, used, model_info, has_images)
    model_info = with_used_towers(config, used, model_info, has_images)
    check_calls(config, graph, used)
    replicas = [GroupId(name, method) for name in used for method in config.models[name].calls]
    check_placement(config, [*map(GroupId, used), *replicas], model_info, None)
    pool_warnings = check_elastic_pools(config)
    tokenizers = _load_tokenizers(paths, config, used)
    models.check_vocabularies(graph, model_info, tokenizers)
    models.check_token_ids(config, graph, model_info)
    models.check_syncs(graph, used, model_info)
    agent_warnings = check_agents(config, graph, tokenizers)
    config = with_prompt_limit(config, graph, model_info)
    splits = [check_split(dataset, config, graph, tokenizers, model_info) for dataset in datasets]
    engine_warnings = check_engines(config, graph, model_info, splits, to_run, trains)
    config = with_steps(config, graph, splits[0])

    warnings = models.idle_models(config, graph, used) + [note for split in splits for note in split.notes]
    warnings += [*file_warnings(config, graph, used, model_info), *reward_warnings, *hub_warnings, *pool_warnings]
    warnings += [*epoch_warnings(config, graph), *agent_warnings, *engine_warnings]
    warnings += implausible_settings(config, graph, len(train) - len(splits[0].dropped))
    warnings += vision_warnings(config, graph, model_info)
    params = check_params(flow, config.params)
    evaluation = splits[1] if held_out else None
    job = JobSpec(config, flow, params, graph, used, model_info, tokenizers, splits[0], evaluation, warnings, hub)
    return replace(
        job, warnings=[*warnings, *check_evaluation(job, as_released=released_train is not None), *check_stopping(job)]
    )


def _check_recorded(config: Config, graph: Graph) -> None:
    known = [name for name, node in graph.nodes.items() if node.kind in ("call", "op")]
    for name in config.debug.record:
        if name not in known:
            raise Refused(f'debug.record: the flow has no call or op "{name}"; {suggest(name, known)}')


def _load_tokenizers(paths: Mapping[str, str], config: Config, roles: Mapping[str, Any]) -> dict[str, Tokenizer]:
    loaded: dict[tuple[str, bool], Tokenizer] = {}
    keys = {name: (path, config.vision_use.includes(name) and roles[name].reads_images) for name, path in paths.items()}
    for name, (path, with_vision) in keys.items():
        try:
            loaded[keys[name]] = loaded.get(keys[name]) or Tokenizer.load(path, config.data, with_vision)
        except Refused as error:
            raise Refused(f"models.{name}.path: {error}") from None
        if config.data.image_processor_kwargs and (layout := loaded[keys[name]].image_layout):
            layout.check_processor()
    return {name: loaded[key] for name, key in keys.items()}
