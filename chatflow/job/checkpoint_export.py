"""Exports the trained models of any checkpoint, in this process and on the CPU. It writes nothing to the run."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch

from chatflow.compiler.checks.models import require_weights
from chatflow.compiler.hub_models import pin_models
from chatflow.config.references import require_values
from chatflow.config.schema import Config, VisionUse
from chatflow.flow.call import Call, running
from chatflow.flow.role import RankContext, Role
from chatflow.job.contents import recorded_files
from chatflow.job.file_records import changes_in_folder
from chatflow.job.fingerprint import IMAGE_PROCESSOR
from chatflow.models.export_format import ExportFormat
from chatflow.parallel.mesh import Mesh
from chatflow.records.errors import ChatflowError, Refused, RunFailed
from chatflow.roles.base import NetworkRole
from chatflow.roles.registry import BUILT_IN, role_class
from chatflow.runtime.failures import describe_failure
from chatflow.storage.checkpoints import Checkpoint, Damaged
from chatflow.storage.folder import Folder
from chatflow.storage.model_state import read_model_state
from chatflow.storage.run_status import DamagedStatus, read_status

_log = logging.getLogger("chatflow")


def export_checkpoint(
    run: Folder, config: Config, checkpoint: Checkpoint, output: Folder, form: ExportFormat
) -> list[Folder]:
    """Writes `output/MODEL` for each trained model, and returns those folders. A failure leaves none of them."""
    roles = _exported_roles(config, checkpoint)
    if not roles:
        raise Refused(f"the checkpoint of step {checkpoint.step} holds no trained model whose role has an export")
    for name, role in roles.items():
        if _is_taken(output, name):
            raise Refused(f"-o: {output / name} exists already; remove it, or choose another folder")
        _check_model_folder(run, config, name, role)
        if not issubclass(role, NetworkRole) and form.dtype != torch.float32:
            _log.warning("--dtype has no effect on %s, whose role writes its own export", name)
    custom = {name for name in roles if config.models[name].role not in BUILT_IN}
    require_values(config, lambda key: key[0] == "models" and key[1] in custom and key[2] == "params")
    config, _, _ = pin_models(config, roles, lambda: run)
    config = _on_one_rank(config).with_vision_use(_vision_use(run, roles))
    with ExitStack() as stages:
        for name, role in roles.items():
            context = RankContext(name, config, Mesh(torch.device("cpu")), export_format=form)
            _export(role(context), checkpoint, stages.enter_context(output.staged(name)))
    return [output / name for name in roles]


def _exported_roles(config: Config, checkpoint: Checkpoint) -> Mapping[str, type[Role]]:
    """A network without an optimizer is in a checkpoint only as the target of `cf.sync`, and a run exports none."""
    saved = checkpoint.models()
    roles = {name: role_class(name, model) for name, model in config.models.items() if name in saved}
    return {
        name: role
        for name, role in roles.items()
        if (config.models[name].optimizer if issubclass(role, NetworkRole) else role.export is not Role.export)
    }


def _is_taken(output: Folder, name: str) -> bool:
    try:
        return bool((output / name).names())
    except RunFailed as error:  # as where it is a file
        raise Refused(f"-o: {error}") from None


def _check_model_folder(run: Folder, config: Config, name: str, role: type[Role]) -> None:
    """The export takes its config, its tokenizer and the weights that were not trained from the model's folder."""
    model, key = config.models[name], f"models.{name}.path"
    if not (issubclass(role, NetworkRole) and model.path and Path(model.path).is_absolute()):
        return
    advice = f"name the model that the run began with, as {key}=FOLDER"
    if not Path(model.path).is_dir():
        raise Refused(f"{key}: there is no folder {model.path}, which has the model's config and tokenizer; {advice}")
    require_weights(config, [name])
    recorded = None
    with suppress(DamagedStatus):
        recorded = recorded_files(read_status(run)).get(name)
    if recorded and (changed := changes_in_folder(recorded, model.path, custom=model.role not in BUILT_IN)):
        if model.lora:
            raise Refused(f"{key}: {changed} since the run, and its adapters fit only the model as it was; {advice}")
        taken = "config and tokenizer, and any weights of it that were not trained"
        _log.warning("%s: %s since the run. The export has that folder's %s", key, changed, taken)


def _vision_use(run: Folder, names: Iterable[str]) -> VisionUse:
    """A model that ran with vision is exported with its processor's chat template, on which it was trained."""
    models: dict[str, Any] = {}
    with suppress(DamagedStatus):
        models = status.checked_identity(run)["models"] if (status := read_status(run)) else {}
    on_text = [name for name in names if models.get(name, {}).get(IMAGE_PROCESSOR) is None]
    return VisionUse(True, on_text=dict.fromkeys(on_text, "it ran on text"), is_optional=True)


def _on_one_rank(config: Config) -> Config:
    """`dtype: auto` stays what it was in a run on GPUs, which decides how LoRA's base weights were rounded."""
    models = {
        name: model.model_copy(update={"dtype": model.compute_dtype(config.device == "cuda"), "calls": {}})
        for name, model in config.models.items()
    }
    return config.model_copy(update={"models": models})


def _export(role: Role, checkpoint: Checkpoint, folder: Path) -> None:
    try:
        with running(Call("export", checkpoint.step)):
            role.setup()
            role.load_state_dict(read_model_state(checkpoint, role.name))
            role.export(folder)
    except Refused as error:
        raise Refused(f"models.{role.name}: {error}") from None
    except Damaged as damage:
        raise Refused(
            f"--step: the checkpoint of step {checkpoint.step} is damaged: {damage}; choose another"
        ) from None
    except (ChatflowError, OSError):
        raise
    except Exception as error:  # of a user's role
        raise RunFailed(f"exporting {role.name} failed:\n{describe_failure(error, role.name, None).message}") from error
