"""A run's identity: the settings that decide its result. `run.json` stores it, and a resume compares it."""

import inspect
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from chatflow import losses
from chatflow.algorithms import reward_model
from chatflow.compiler.preflight import JobSpec
from chatflow.config.keys import SPEED_ONLY
from chatflow.config.redaction import as_written, hidden, is_server
from chatflow.config.schema import CallConfig, Config, ReadingConfig, RewardFunctionConfig
from chatflow.flow.graph import Node, Ref
from chatflow.flow.leaves import replace_leaves
from chatflow.job.code_digest import file_digest, functions_digest
from chatflow.job.code_origin import is_built_in, module_of
from chatflow.job.stored_secrets import concealed, reconciled, replacements
from chatflow.models.weight_files import weights_digest
from chatflow.rewards.kinds import kind_of
from chatflow.storage.hub import model_folder
from chatflow.storage.processor_files import image_processor_settings

# Settings that change speed, length or reporting, and so may differ on a resume.
_FREE_IN_RUN = {
    *("steps", "output_dir", "device", "pools", "checkpoint", "faults", "eval", "tracking", "debug", "samples"),
    "models",  # which `_model` adds one by one
}
# In place of the settings for reading, the rows that they lead to count.
_FREE_IN_DATA = {"eval", "epochs", "max_image_pixels", *ReadingConfig.model_fields}
_FREE_IN_FUNCTION = {"name", "timeout", "retries", "batch_size", "concurrency", "processes"}
FUNCTION_FLOW = "a function with code "
"""How the identity of a flow that was passed to `chatflow.run` begins. Its digest follows."""
IMAGE_PROCESSOR = "image_processor"
"""In the identity of a model that could read images: its processor's settings, or None if it runs on text."""
_MAPPINGS_OF_THE_USER = (
    ("models",),
    ("functions",),
    ("chat_template_kwargs",),
    ("image_processor_kwargs",),
    (IMAGE_PROCESSOR,),
)


def identify(job: JobSpec) -> dict[str, Any]:
    """The job's identity, which is shaped like the config and holds no secret. `job` must have the redacted config.

    Files count by their content, since a Ray job has them in a new place each time.
    """
    config = job.config
    masks = masked_params(job)
    identity = config.model_dump(mode="json", exclude=_FREE_IN_RUN) | {
        "compute_flow": _by_content(config.compute_flow) if config.compute_flow else _flow_function(job, masks),
        "params": dict(job.params),
        "params beyond the flow's signature": sorted(job.params.keys() - inspect.signature(job.flow).parameters),
        "data": config.data.model_dump(exclude=_FREE_IN_DATA) | {"train": f"rows {job.train.dataset.fingerprint}"},
        "episodes": config.episodes.model_dump(mode="json", exclude={"max_live"}),
        "schedule": {"max_staleness": config.schedule.max_staleness},
        "models": {name: _model(config, name) | _vision(job, name) for name in job.roles},
    }
    return concealed(json.loads(_to_json(identity)), config.params)


def without_secrets(stored: dict[str, Any], now: dict[str, Any], job: JobSpec) -> dict[str, Any]:
    """A stored identity with its secrets masked, and equal to `now` wherever only a secret differs."""
    result: dict[str, Any] = reconciled(hidden(stored), now)
    # The digest of a flow covers the arguments of its calls, in which an earlier job had its own secrets.
    as_stored = not job.config.compute_flow and _secret_params(job, stored.get("params"))
    if as_stored and stored.get("compute_flow") == _flow_function(job, as_stored):
        result["compute_flow"] = now["compute_flow"]
    return result


def masked_params(job: JobSpec) -> dict[str, str]:
    """Each text among the flow's parameters that holds a secret, with its masked form."""
    return _secret_params(job, _concealed_params(job))


def _concealed_params(job: JobSpec) -> Any:
    return concealed({"params": _params(job)}, as_written(job.config)["params"])["params"]


def _params(job: JobSpec) -> Any:
    return json.loads(_to_json(dict(job.params)))


def _secret_params(job: JobSpec, others: Any) -> dict[str, str]:
    """Each of the flow's parameters that holds a secret, with the text that `others` have in its place."""
    return replacements(_params(job), _concealed_params(job), others)


def stored_rows(identity: dict[str, Any]) -> str:
    """The fingerprint of the training rows in an identity."""
    return str(identity["data"]["train"]).removeprefix("rows ")


def with_later_settings(stored: dict[str, Any]) -> dict[str, Any]:
    """A stored identity, with the settings that its release lacked at the values that it behaved by."""
    later: dict[str, dict[str, Any]]
    later = {"data": {"chat_template_kwargs": {}}, "sampling": {"stop": []}}
    later["episodes"] = {"max_result_tokens": None, "history": "extend"}
    return stored | {section: keys | stored[section] for section, keys in later.items() if section in stored}


def differences(before: Any, now: Any, key: tuple[str, ...] = ()) -> Iterator[str]:
    """A line for each setting in which two identities differ, or their parts at `key`."""
    if not (isinstance(before, dict) and isinstance(now, dict)):
        if key[:-1] == ("models",) and (before is None) != (now is None):
            yield f"{'.'.join(key)} is {'no longer used' if now is None else 'new'}"
        elif before != now:
            yield f"{'.'.join(key)} was {before!r} and is now {now!r}"
        return
    # A key that only one side has is a setting, or a flow's argument, that another release added.
    named_by_user = key != ("params",) and ("params" in key or key[-1:] in _MAPPINGS_OF_THE_USER)
    for name in before | now:
        if named_by_user or (name in before and name in now):
            yield from differences(before.get(name), now.get(name), (*key, name))


def _model(config: Config, name: str) -> dict[str, Any]:
    model = config.models[name]
    is_folder = model.path and Path(model.path).is_dir()
    return model.model_dump(mode="json", exclude=SPEED_ONLY) | {
        "role": _by_content(model.role),
        "path": f"weights {weights_digest(Path(str(model.path)))}" if is_folder else model.path,
        "calls": {"generate": {"engine": model.calls.get("generate", CallConfig()).engine}},
        "functions": {index: _function(entry) for index, entry in enumerate(model.functions)},
    }


def _vision(job: JobSpec, name: str) -> dict[str, Any]:
    if name not in job.model_info or job.model_info[name].why_no_images:
        return {}
    path = model_folder(job.config.models[name])
    return {IMAGE_PROCESSOR: image_processor_settings(path) if job.model_info[name].tower else None}


def _function(entry: RewardFunctionConfig) -> dict[str, Any]:
    settings = entry.model_dump(mode="json", exclude=_FREE_IN_FUNCTION)
    settings["function"] = _by_content(entry.function)
    free = kind_of(entry).connection_params
    settings["params"] = {name: value for name, value in settings["params"].items() if name not in free}
    return settings


def _by_content(reference: str) -> str:
    if is_server(reference):
        return "a server"  # whose address changes when its cluster is rebuilt
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py"):
        return reference
    return f"{name} in code {file_digest(Path(file))}"


def _flow_function(job: JobSpec, secrets: Mapping[str, str]) -> str:
    """A function passed to `chatflow.run` counts by its source, that of its ops, losses and envs, and constants."""
    nodes = [node for node in job.graph.nodes.values() if node.function is not reward_model.margins]
    given = [each for node in nodes for each in (node.function, *node.args, node.kwargs.get("env"))]
    functions = [job.flow, *(getattr(each, "func", each) for each in given if callable(each))]
    own = [each for each in functions if not is_built_in(each)]
    # Plain values only, so that a later release's graph records give the same digest.
    calls = [(node.name, replace_leaves((node.args, _keywords(node)), Ref, lambda ref: ref.node)) for node in nodes]
    constants = _to_json(calls)
    for secret, other in secrets.items():
        constants = constants.replace(_to_json(secret)[1:-1], _to_json(other)[1:-1])
    return f"{FUNCTION_FLOW}{functions_digest(own, constants)}"


def _keywords(node: Node) -> dict[str, Any]:
    """The node's keyword arguments that count in the digest.

    Built-in flows did not pass `margin`, `dual_clip` or `importance_band` in the first release. Leaving out
    `margin`, and the others where they are unset, keeps the digests that its runs have stored.
    """
    if not any(module_of(each) == losses.__name__ for each in node.args):
        return dict(node.kwargs)
    later = {"margin", *(name for name in ("dual_clip", "importance_band") if node.kwargs.get(name) is None)}
    return {name: value for name, value in node.kwargs.items() if name not in later}


def _to_json(value: Any) -> str:
    def plain(other: Any) -> Any:
        return other.tolist() if hasattr(other, "tolist") else getattr(other, "__name__", type(other).__name__)

    return to_json(value, fallback=plain, bytes_mode="hex", inf_nan_mode="strings").decode()
