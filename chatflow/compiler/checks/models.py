"""Checks that each model's settings fit its role, its files and the other models."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path

from chatflow.compiler.checks.experts import check_replay
from chatflow.compiler.checks.model_files import check_files
from chatflow.compiler.flows import calls, token_readers
from chatflow.config.keys import NETWORK_ONLY
from chatflow.config.schema import Config, ModelConfig
from chatflow.flow.graph import Graph, MethodKind
from chatflow.flow.role import Role
from chatflow.models.configs import NO_CUSTOM_CODE
from chatflow.models.info import ModelInfo
from chatflow.models.weight_files import weight_files
from chatflow.records.errors import Refused, suggest
from chatflow.roles.base import NetworkRole
from chatflow.roles.policy import Policy
from chatflow.roles.protocols import Offloadable, WeightSync
from chatflow.roles.registry import BUILT_IN
from chatflow.roles.reward import Reward
from chatflow.tokenization.tokenizer import Tokenizer

# The fields of `Shape` in which the two models of a `cf.sync` may differ. `active_experts` changes no weight, and the
# other two are inferred from the config, so they can differ where the weights match.
_MAY_DIFFER = ("active_experts", "gated", "positions")


def check_settings(config: Config, name: str, role: type[Role]) -> None:
    key, model = f"models.{name}", config.models[name]
    if model.lora:
        from chatflow.models.lora import check_lora  # seconds

        check_lora(model, key)
    if model.offload and not issubclass(role, Offloadable):
        raise Refused(f"{key}.offload: only the built-in roles have this, and those with offload and onload; remove it")
    if model.routing_replay and not issubclass(role, Policy):
        raise Refused(f"{key}.routing_replay: only a policy samples, and so has a choice to replay; remove it")
    if not issubclass(role, NetworkRole):
        for setting in NETWORK_ONLY:
            if getattr(model, setting):
                raise Refused(f"{key}.{setting}: only the built-in roles have this; remove it")
        return
    if model.params and role in BUILT_IN.values():  # a subclass may read them
        raise Refused(f"{key}.params: only a role of your own takes params; a flow's go under the top-level params")
    for setting in () if issubclass(role, Reward) else ("label", "functions"):
        if getattr(model, setting):
            raise Refused(f"{key}.{setting}: only a reward has this; remove it, or set role: reward")
    if not model.path and not model.functions:
        functions = ", or list its functions" if issubclass(role, Reward) else ""
        raise Refused(f"{key}.path: missing; give a hub name or a folder{functions}")
    for setting in ("label", "optimizer", "pool", "devices", "calls"):
        if not model.path and getattr(model, setting):
            raise Refused(f"{key}.{setting}: applies to a classifier, and this reward has no path; remove it")


def check_network(name: str, model: ModelConfig, role: type[Role], model_info: ModelInfo) -> None:
    key = f"models.{name}"
    check_files(key, model, model_info)
    if model.routing_replay:
        check_replay(key, model, model_info)
    if not issubclass(role, Reward):
        if not model_info.is_causal:
            what = "policy" if issubclass(role, Policy) else "critic"
            if model_info.towers:
                raise Refused(
                    f"{key}.path: this {model_info.model_type} is a multimodal model whose language model chatflow "
                    f"cannot run on its own; save that part as a checkpoint, and name it as the {what}"
                )
            raise Refused(f"{key}.path: a {what} needs a causal language model, not this {model_info.model_type}")
    elif not model_info.is_classifier:
        if model.optimizer is None or model.label:
            if model_info.custom_class:
                raise Refused(
                    f"{key}.path: the head of {model.path} is in custom code, the class {model_info.custom_class}, "
                    f"and {NO_CUSTOM_CODE}; serve the model and list its URL under functions"
                )
            raise Refused(
                f"{key}.path: {model.path} has no classifier head; name a sequence classifier, "
                "or train a head with an optimizer and no label"
            )
    elif model.label is None and len(model_info.labels) > 1:
        raise Refused(
            f"{key}.label: missing, and the classifier has several; choose from {', '.join(model_info.labels)}"
        )
    elif model.label is not None and model.label not in model_info.labels:
        raise Refused(f'{key}.label: the classifier has no "{model.label}"; {suggest(model.label, model_info.labels)}')


def require_weights(config: Config, networks: Iterable[str]) -> None:
    """For a run. `check` does without weight files."""
    for name in networks:
        folder = Path(str(config.models[name].path))
        if folder.is_dir() and not weight_files(folder):
            raise Refused(f"models.{name}.path: {folder} has no weight files; name a folder that save_pretrained wrote")


def check_vocabularies(graph: Graph, model_info: Mapping[str, ModelInfo], tokenizers: Mapping[str, Tokenizer]) -> None:
    for writer, reader in token_readers(graph, model_info):
        same = tokenizers[writer] is tokenizers[reader] or (
            tokenizers[writer].vocabulary_digest == tokenizers[reader].vocabulary_digest
        )
        written = min(model_info[writer].vocabulary or 0, model_info[writer].shape.vocabulary)  # ids that it samples
        if not same or (model_info[reader].vocabulary or 0) < written:
            raise Refused(
                f"models.{reader}.path: its vocabulary is not that of {writer}, whose token ids it reads; "
                "use a model of the same family"
            )


def check_token_ids(config: Config, graph: Graph, model_info: Mapping[str, ModelInfo]) -> None:
    """Refuses stop ids, and a `k` of `top_logprobs`, that lie beyond a model's vocabulary."""
    for node in calls(graph, MethodKind.GENERATE):
        size = model_info[node.owner].vocabulary if node.owner in model_info else None
        if size and any(stop >= size for stop in config.sampling.stop_ids or ()):
            raise Refused(f"sampling.stop_ids: {node.owner} has only the ids 0 to {size - 1}; remove the others")
    for node in calls(graph, MethodKind.TOP_LOGPROBS):
        k, info = node.kwargs.get("k", node.args[-1] if node.args else None), model_info.get(node.owner)
        if info and isinstance(k, int) and k > info.predicted_ids:
            raise Refused(f"{node.where}: k is {k:,}, and {node.owner} has {info.predicted_ids:,} ids; lower k")


def check_syncs(graph: Graph, roles: Mapping[str, type[Role]], model_info: Mapping[str, ModelInfo]) -> None:
    """Refuses a `cf.sync` between two models whose weights do not correspond, unless a role converts them."""
    for node in graph.nodes.values():
        if not (node.source and node.model and {node.source, node.model} <= model_info.keys()):
            continue
        if any(_converts_weights(roles[name]) for name in (node.source, node.model)):
            continue
        for name in (node.source, node.model):
            if (quantization := model_info[name].quantization) and not quantization.dequantizes:
                raise Refused(
                    f"{node.where}: cf.sync needs plain weights, and {name} is quantized with {quantization.method}; "
                    f"set models.{name}.path to the model without quantization"
                )
        source, target = asdict(model_info[node.source].shape), asdict(model_info[node.model].shape)
        if size := next((key for key in source if source[key] != target[key] and key not in _MAY_DIFFER), None):
            raise Refused(
                f"{node.where}: cf.sync needs two models of one shape, and {node.source} and {node.model} differ "
                f"({size.replace('_', ' ')}: {source[size]} and {target[size]}); give both the same architecture"
            )


def _converts_weights(role: type[Role]) -> bool:
    """Whether the role has its own way to send or take the weights of a sync."""
    methods = (getattr(role, method.__name__) for method in (WeightSync.named_weights, WeightSync.load_weights))
    return not {*methods} <= {NetworkRole.named_weights, NetworkRole.load_weights, Policy.load_weights}


def idle_models(config: Config, graph: Graph, used: Mapping[str, type[Role]]) -> list[str]:
    """Warnings of settings that have no effect, and of state that no checkpoint would hold."""
    written = {node.model for node in graph.nodes.values() if node.writes}
    warnings = []
    for name, model in config.models.items():
        if name not in used:
            warnings.append(f"models.{name}: the flow never calls it, so it is not started")
        elif model.optimizer and name not in written:
            warnings.append(f"models.{name}.optimizer: the flow never trains this model")
        elif name in written and used[name].state_dict is Role.state_dict:
            warnings.append(f"models.{name}: its role has no state_dict, so a resumed run starts it afresh")
        elif name in written and (saver := _saves_without_loading(used[name])):
            warnings.append(
                f"models.{name}: {saver.__name__} has a state_dict and no load_state_dict, "
                "so a resumed run starts that state afresh; add one"
            )
    return warnings


def _saves_without_loading(role: type[Role]) -> type | None:
    """The class that adds to the role's `state_dict` after the last one that restores state, if there is one."""
    for each in role.__mro__:
        if "load_state_dict" in vars(each):
            break
        if "state_dict" in vars(each):
            return each
    return None
