"""Packed products against the layers that they stand in for."""

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from chatflow.rollout.builtin.prepacked import packed_product

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
LAYERS = {
    "one": lambda: [nn.Linear(40, 50, bias=False)],
    "three with biases": lambda: [nn.Linear(40, width) for width in (24, 7, 7)],
    "transposed": lambda: [Conv1D(50, 40)],
}


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("packed_for", [2, 5, 16, 17])
@torch.no_grad()
def test_any_number_of_rows_gives_the_layers_own_outputs(kind, packed_for):
    torch.manual_seed(0)
    layers = LAYERS[kind]()
    product = packed_product(layers, packed_for)
    for rows in (1, 2, 3, 5, 16, 17, 100):
        for x in (torch.randn(rows, 40), torch.randn(1, rows, 40), torch.randn(rows + 1, 80)[1:, ::2]):
            torch.testing.assert_close(product(x), torch.cat([layer(x) for layer in layers], -1))


@pytest.mark.parametrize("packed_for", [2, 13, 16])
@torch.no_grad()
def test_a_convolution_never_converts_its_weights_again(packed_for, capfd):
    product = packed_product([nn.Linear(576, 1536)], packed_for)
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        for rows in range(1, 20):
            product(torch.ones(rows, 576))
    log = capfd.readouterr().out
    assert log.count(",exec,cpu,convolution,") == packed_for - 1
    assert ",exec,cpu,reorder," not in log
