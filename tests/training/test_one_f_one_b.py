from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from chatflow.training.deepspeed.schedule import one_f_one_b
from tests.training.passes import update


@pytest.mark.parametrize(
    ("index", "count", "expected"),
    [
        (0, 5, "F0 F1 F2 B0 F3 B1 F4 B2 B3 B4"),
        (1, 5, "F0 F1 B0 F2 B1 F3 B2 F4 B3 B4"),
        (2, 5, "F0 B0 F1 B1 F2 B2 F3 B3 F4 B4"),
        (0, 1, "F0 B0"),
    ],
)
def test_a_stage_of_three_warms_up_and_then_alternates(index, count, expected):
    passes = []
    links = {"send_forward": id, "send_backward": id, "receive_gradient": torch.ones_like}
    stage = SimpleNamespace(count=3, index=index, last=index == 2, received=None, **links)

    def forward(batch):
        passes.append(f"F{batch}")
        return torch.tensor([float(batch)])

    backend = SimpleNamespace(
        pipeline_stage=stage,
        dummies_for_update=lambda _: 0,
        accumulating=nullcontext,
        schedule=lambda micro_batches: one_f_one_b(micro_batches, 3, index),
        forward=forward,
        backward=lambda loss, dummy: passes.append(f"B{int(loss)}"),
        step=id,
    )
    update(backend, range(count), torch.sum, None, 0.1)
    assert " ".join(passes) == expected
