"""Packed products against the layers that they stand in for."""

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from chatflow.rollout.builtin.prepacked import prepacked_linear

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
LAYERS = {
    "one": lambda: [nn.Linear(40, 50, bias=False)],
    "three with biases": lambda: [nn.Linear(40, width) for width in (24, 7, 7)],
    "in pieces": lambda: [nn.Linear(40, width) for width in (300, 101)],
    "transposed": lambda: [Conv1D(50, 40)],
}


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("prepacked_for", [2, 5, 16, 17])
@torch.no_grad()
def test_any_number_of_rows_gives_the_layers_own_outputs(kind, prepacked_for, monkeypatch):
    monkeypatch.setattr("chatflow.rollout.builtin.prepacked._PIECE_BYTES", 200 * 40 * 4)
    torch.manual_seed(0)
    layers = LAYERS[kind]()
    prepacked = prepacked_linear(layers, prepacked_for)
    for rows in (1, 2, 3, 5, 16, 17, 100):
        for x in (torch.randn(rows, 40), torch.randn(1, rows, 40), torch.randn(rows + 1, 80)[1:, ::2]):
            torch.testing.assert_close(prepacked(x), torch.cat([layer(x) for layer in layers], -1))


@pytest.mark.parametrize("prepacked_for", [2, 13, 16])
@torch.no_grad()
def test_a_convolution_never_converts_its_weights_again(prepacked_for, capfd):
    prepacked = prepacked_linear([nn.Linear(576, 1536)], prepacked_for)
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        for rows in range(1, 20):
            prepacked(torch.ones(rows, 576))
    log = capfd.readouterr().out
    assert log.count(",exec,cpu,convolution,") == prepacked_for - 1
    assert ",exec,cpu,reorder," not in log
