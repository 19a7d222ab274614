"""The `is_cuda` branches on fake tensors, which have shapes, dtypes and a device, and no numbers.

This needs a CUDA build of torch and no GPU. It checks each call's signature and result, in the forward pass only.
"""

from array import array

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from chatflow.models.head import Head
from chatflow.models.hooks import AttentionOptions
from chatflow.models.packed.attention import PackedAttention
from chatflow.models.packed.packing import pack
from chatflow.rollout.builtin.eager_attention import eager_attention
from chatflow.rollout.builtin.layout import PassLayout, Span
from tests.models.operations import Operations
from tests.models.reference import mixed_rows

pytestmark = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")
CUDA = torch.device("cuda", 0)
aten = torch.ops.aten


@pytest.fixture
def operations(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    with FakeTensorMode(allow_non_fake_inputs=True), Operations() as record, torch.no_grad():
        yield record.dtypes.keys()


def inputs(tokens):
    """A query, key and value, laid out as a model gives them."""
    return [torch.empty(1, tokens, heads, 64, dtype=torch.bfloat16, device=CUDA).transpose(1, 2) for heads in (4, 2, 2)]


def attend_to_cache(spans, options):
    layout = PassLayout(
        [Span([0] * size, start, prompt, array("i", blocks)) for size, start, prompt, blocks in spans], 4
    )
    keys, values = (torch.empty(8, 2, 4, 64, dtype=torch.bfloat16, device=CUDA) for _ in range(2))
    return eager_attention(layout, CUDA)(inputs(len(layout.tokens))[0], keys, values, options)


def assert_is_attention(output, tokens):
    assert (output.shape, output.dtype, output.device) == ((1, tokens, 4, 64), torch.bfloat16, CUDA)


@pytest.mark.parametrize(
    "scores", [AttentionOptions(0.1), AttentionOptions(0.1, window=5), AttentionOptions(0.1, softcap=50.0)]
)
def test_packed_attention(operations, scores):
    packing = pack(mixed_rows(), [one.predictors for one in mixed_rows()])
    tokens = len(packing.tokens)
    assert_is_attention(PackedAttention(packing, CUDA)(*inputs(tokens), scores), tokens)
    assert (aten.bmm.dtype if scores.softcap else torch.ops.torch_attn._varlen_attn.default) in operations


def test_decoding(operations):
    spans = [(1, 5, 5, [0, 1, 2]), (1, 7, 5, [0, 1, 3]), (1, 9, 8, [4, 5, 6])]
    assert_is_attention(attend_to_cache(spans, AttentionOptions(0.1, window=4, softcap=50.0)), 3)
    assert aten.bmm.dtype in operations and aten.bmm.default not in operations


def test_extending(operations):
    spans = [(3, 6, 5, [0, 1, 2]), (2, 8, 8, [4, 5, 6])]
    assert_is_attention(attend_to_cache(spans, AttentionOptions(0.1, softcap=50.0)), 5)
    assert aten.bmm.dtype in operations


def test_the_head(operations, monkeypatch):
    monkeypatch.setattr("chatflow.kernels.TRITON_DEVICES", ())  # Triton needs real memory
    linear, head = nn.Linear(64, 300, dtype=torch.bfloat16, device=CUDA), Head(softcap=30.0, block_logits=1000)
    states = torch.empty(7, 64, dtype=torch.bfloat16, device=CUDA)
    logits = head.logits(linear, states)
    scores = head.score(linear, states, torch.zeros(7, dtype=torch.int64, device=CUDA), 0.7, "grad")
    assert (logits.shape, logits.dtype, scores.shape, scores.dtype) == ((7, 300), torch.float32, (2, 7), torch.float32)
    assert aten.mm.dtype in operations and not {aten.mm.default, aten.addmm.default} & operations
