"""The one place that names the backend which trains a model."""

import torch
from torch import nn

from chatflow.config.schema import Config, ModelConfig
from chatflow.config.timeouts import collective_seconds
from chatflow.parallel.mesh import Mesh
from chatflow.training.backend import TrainBackend
from chatflow.training.deepspeed.backend import DeepSpeedBackend
from chatflow.training.deepspeed.settings import check_model
from chatflow.training.deepspeed.startup import import_deepspeed


def check_backend_settings(key: str, model: ModelConfig) -> None:
    """Refuses a layout or settings that the backend cannot train with. `key` is where `model` stands."""
    check_model(key, model)


def preload_for_cpus() -> None:
    """Imports the backend's library ahead of any model, in the process that CPU workers are forked from."""
    import_deepspeed("cpu")


def start_train_backend(network: nn.Module, run: Config, model: str, mesh: Mesh, dtype: torch.dtype) -> TrainBackend:
    """Shards the whole `network` over `mesh`, and gives it the optimizer that the config gives `model`."""
    return DeepSpeedBackend.for_model(
        network, run.models[model], f"models.{model}", mesh, dtype, collective_seconds(run)
    )
