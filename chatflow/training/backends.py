"""Chooses the backend that trains a model. There is one so far."""

import torch
from torch import nn

from chatflow.config.schema import Config
from chatflow.config.timeouts import collective_seconds
from chatflow.parallel.mesh import Mesh
from chatflow.training.backend import TrainBackend
from chatflow.training.deepspeed.backend import DeepSpeedBackend


def start_train_backend(network: nn.Module, run: Config, model: str, mesh: Mesh, dtype: torch.dtype) -> TrainBackend:
    """Shards the whole `network` over `mesh`, and gives it the optimizer that the config gives `model`."""
    return DeepSpeedBackend.for_model(
        network, run.models[model], f"models.{model}", mesh, dtype, collective_seconds(run)
    )
