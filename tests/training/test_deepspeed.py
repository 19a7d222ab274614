"""The backend against plain single-process PyTorch, on 1, 2 and 3 ranks and at every ZeRO stage."""

import functools
import gc
import itertools
import math
import os
import subprocess
import sys
import warnings
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from chatflow.config.schema import OptimizerConfig
from chatflow.parallel.rendezvous import local_mesh
from chatflow.records.errors import Refused
from chatflow.training.backend import Update
from chatflow.training.deepspeed.backend import DeepSpeedBackend
from scripts.harness.ranks import as_if_large, run_ranks
from tests.training import passes

VOCABULARY, WIDTH = 11, 7  # neither 2 nor 3 ranks divide any weight
POISON = VOCABULARY  # a token that makes the activations NaN
DUMMY = [np.array([1, POISON])]
FP32, BF16 = torch.float32, torch.bfloat16
LAYOUTS = [(1, 3), *itertools.product([2], range(4)), (3, 2), (3, 3)]
every_layout = pytest.mark.parametrize(("size", "zero"), LAYOUTS)
BF16_LAYOUTS = [(1, 3), (2, 0), (2, 2), (2, 3)]  # in bfloat16, stage 0 runs as stage 1
in_bfloat16 = pytest.mark.parametrize(("size", "zero"), BF16_LAYOUTS)
every_layout_and_dtype = pytest.mark.parametrize(
    ("size", "zero", "dtype"),
    [*((*layout, FP32) for layout in LAYOUTS), *((*layout, BF16) for layout in BF16_LAYOUTS)],
    ids=str,
)

SGD = OptimizerConfig(name="sgd", lr=0.5, max_grad_norm=None)
CLIPPED = OptimizerConfig(name="sgd", lr=0.5, max_grad_norm=0.1, weight_decay=0.1)
ADAMW = OptimizerConfig(lr=0.01, weight_decay=0.3, betas=(0.8, 0.9), eps=1e-4, max_grad_norm=2.0)
OPTIMIZERS = {"sgd": SGD, "clipped": CLIPPED, "adamw": ADAMW}


class Net(nn.Module):
    """Has a tied, a frozen and an unused weight."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.frozen = nn.Linear(WIDTH, WIDTH, bias=False).requires_grad_(False)
        self.up = nn.Linear(WIDTH, 13)
        self.down = nn.Linear(13, WIDTH, bias=False)
        self.norm = nn.LayerNorm(WIDTH)
        self.unused = nn.Linear(WIDTH, 1, bias=False)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, rows):
        tokens = torch.from_numpy(np.concatenate(rows))
        hidden = self.embed(tokens % VOCABULARY)
        hidden = hidden * torch.where(tokens == POISON, math.nan, 1.0)[:, None].to(hidden.dtype)
        hidden = self.norm(self.frozen(hidden) + self.down(self.up(hidden).tanh()))
        logits = self.head(hidden).float()
        return nn.functional.cross_entropy(logits, (3 * tokens + 1) % VOCABULARY, reduction="none"), None


def rows_of(step):
    """Five rows, then one, so that ranks have uneven shares and then none."""
    random = np.random.default_rng(step)
    return [random.integers(VOCABULARY, size=random.integers(2, 6)) for _ in range((5, 1, 4)[step % 3])]


def rate(config, step):
    return config.lr / (step + 1)


def start(mesh, zero, config, dtype=FP32, module=None, settings=None):
    return DeepSpeedBackend(
        module or Net(), config, zero=zero, mesh=mesh, dtype=dtype, timeout_seconds=60, settings=settings
    )


def share(mesh, rows):
    return [[row] for row in rows[mesh.dp_rank :: mesh.dp_size]]


def train(backend, mesh, config, step, rows=None):
    rows = rows or rows_of(step)
    tokens = sum(map(len, rows))
    return passes.update(backend, share(mesh, rows), lambda out: out[0].sum() / tokens, DUMMY, rate(config, step))


def score(backend, mesh):
    return [output[0] for output in passes.infer(backend, share(mesh, rows_of(0)[:2]), DUMMY)]


@functools.cache
def plain(name, steps=3):
    """The weights and gradient norms of plain PyTorch, on whole batches."""
    config, net = OPTIMIZERS[name], Net()
    trained = [p for p in net.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim == 2], "weight_decay": config.weight_decay},
        {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0},
    ]
    adamw = config.name == "adamw"
    optimizer = torch.optim.AdamW(groups, betas=config.betas, eps=config.eps) if adamw else torch.optim.SGD(groups)
    norms = []
    for step in range(steps):
        for parameter in trained:
            parameter.grad = torch.zeros_like(parameter)
        net(rows_of(step))[0].mean().backward()
        norms.append(float(nn.utils.clip_grad_norm_(trained, config.max_grad_norm or math.inf)))
        for group in optimizer.param_groups:
            group["lr"] = rate(config, step)
        optimizer.step()
    return {name: p.detach() for name, p in net.named_parameters()}, norms


def net_with(weights):
    net = Net()
    net.load_state_dict({**weights, "head.weight": weights["embed.weight"]})
    return net.requires_grad_(False)


def assert_same(actual, expected, atol=0.0):
    torch.testing.assert_close(actual, expected, rtol=0, atol=atol)


# What the ranks do. Each world runs all of it once, and the tests below read the results.


def straight(mesh, zero, name, dtype):
    config = OPTIMIZERS[name]
    backend = start(mesh, zero, config, dtype)
    states, updates = [dict(backend.state())] if name == "adamw" else [], []
    for step in range(3):
        updates.append(train(backend, mesh, config, step))
        if name == "adamw":
            states.append(dict(backend.state()))
    return {"states": states, "updates": updates, "weights": dict(backend.weights())}


def disturbed(mesh, zero, dtype, states):
    """The AdamW run again, with everything between its updates that must leave no trace."""
    backend, seen = start(mesh, zero, ADAMW, dtype, Net(seed=1)), {}
    backend.load_state(states[1])
    seen["loaded"] = dict(backend.state())
    train(backend, mesh, ADAMW, 1)
    seen["scores"] = score(backend, mesh)
    with backend.gathered(), torch.no_grad():
        seen["samples"] = [backend.module(rows_of(0))[0] for _ in range(2 * mesh.rank + 1)]
        seen["weights inside"] = dict(backend.weights())
        seen["scores inside"] = score(backend, mesh)
    seen["elements"] = backend.module.up.weight.numel()
    seen["nan"] = train(backend, mesh, ADAMW, 2, [*rows_of(0), DUMMY[0]])
    overflow = 1.0 if mesh.rank else math.inf
    seen["inf"] = passes.update(backend, [rows_of(0)], lambda out: out[0].sum() * overflow, DUMMY, 0.1)
    seen["empty"] = passes.update(backend, [], None, DUMMY, 0.1)
    seen["after skips"] = dict(backend.state())
    train(backend, mesh, ADAMW, 2)
    seen["resumed"] = dict(backend.state())

    score(backend, mesh)
    backend.load_state(states[0])
    for step in range(3):
        train(backend, mesh, ADAMW, step)
    seen["rolled back"] = dict(backend.state())

    backend.load_weights((name, p.detach()) for name, p in Net(seed=2).named_parameters())
    seen["replaced"] = dict(backend.state()), score(backend, mesh)
    return seen


def moved(mesh, zero, state):
    backend = start(mesh, zero, ADAMW, module=Net(seed=1))
    backend.load_state(state)
    train(backend, mesh, ADAMW, 2)
    return dict(backend.weights())


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))

    def forward(self, values):
        return torch.tensor(values) * self.weight


def gradient_of(mesh, zero, dtype, batches, count):
    backend = start(mesh, zero, SGD, dtype, Scale())
    update = passes.update(backend, batches, lambda out: out.sum() / count, [math.inf], 1.0)
    return update.grad_norm, 1 - dict(backend.weights())["weight"].item()


def everything(mesh, zeros, foreign_state):
    as_if_large(8)
    seen = {}
    uneven = [[[1.0, 2.0], [3.0, 4.0, 5.0]], [[7.0]], []]
    batches = uneven[mesh.rank] if mesh.size > 1 else uneven[0] + uneven[1]
    for zero in zeros:
        for dtype in (FP32, BF16) if (mesh.size, zero) in BF16_LAYOUTS else (FP32,):
            for name in OPTIMIZERS if dtype == FP32 else ("clipped", "adamw"):
                seen[zero, name, dtype] = straight(mesh, zero, name, dtype)
            seen[zero, "disturbed", dtype] = disturbed(mesh, zero, dtype, seen[zero, "adamw", dtype]["states"])
        seen[zero, "mean", FP32] = gradient_of(mesh, zero, FP32, batches, 6)
        seen[zero, "sum", BF16] = gradient_of(mesh, zero, BF16, [[1024.0], [1.0], [1.0], [1.0]], 1)
        seen[zero, "moved", FP32] = moved(mesh, zero, foreign_state)
    return seen


@functools.cache
def world(size):
    """Two ranks continue from the state of one, and one and three ranks from that of two."""
    if size == 2:
        foreign = run_ranks(straight, 1, 0, "adamw", FP32)[0]["states"][2]
    else:
        foreign = world(2)[0][3 if size == 1 else 2, "adamw", FP32]["states"][2]
    return run_ranks(everything, size, [zero for ranks, zero in LAYOUTS if ranks == size], foreign)


def results(size, zero, name, dtype=FP32):
    return [rank[zero, name, dtype] for rank in world(size)]


@every_layout
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_updates_and_norms_match_plain_pytorch(size, zero, name):
    weights, norms = plain(name)
    assert min(norms) > CLIPPED.max_grad_norm
    for rank in results(size, zero, name):
        assert_same(rank["weights"], weights, atol=1e-5)
        assert [update.grad_norm for update in rank["updates"]] == pytest.approx(norms, rel=1e-5)
        assert not any(update.skipped for update in rank["updates"])


@every_layout
def test_a_loss_is_the_mean_of_all_tokens_and_not_a_mean_of_means(size, zero):
    for norm, gradient in results(size, zero, "mean"):
        assert (norm, gradient) == pytest.approx((22 / 6, 22 / 6), rel=1e-6)


@in_bfloat16
def test_bfloat16_follows_float32_from_exact_masters(size, zero):
    initial, (weights, norms) = plain("clipped", 0)[0], plain("clipped")
    started = results(size, zero, "adamw", BF16)[0]["states"][0]
    for rank in results(size, zero, "clipped", BF16):
        for name in (name for name in weights if not name.startswith("frozen")):
            assert_same(started[f"weights/{name}"], initial[name])
            error, change = rank["weights"][name] - weights[name], weights[name] - initial[name]
            assert error.norm() <= 0.05 * change.norm(), name
        assert [update.grad_norm for update in rank["updates"]] == pytest.approx(norms, rel=0.03)


@every_layout
def test_bfloat16_gradients_accumulate_in_float32(size, zero):
    # In bfloat16, 1024 + 1 is 1024.
    for norm, gradient in results(size, zero, "sum", BF16):
        assert (norm, gradient) == pytest.approx((1027 * size, 1027 * size), rel=1e-6)


@every_layout_and_dtype
def test_a_non_finite_gradient_on_one_rank_changes_nothing_on_any(size, zero, dtype):
    states = results(size, zero, "adamw", dtype)[0]["states"]
    for rank in results(size, zero, "disturbed", dtype):
        assert rank["nan"] == rank["inf"] == Update(math.inf, skipped=True)
        assert rank["empty"] == Update(0.0, skipped=False)
        assert_same(rank["after skips"], states[2])


@every_layout_and_dtype
def test_training_continues_bit_for_bit_after_a_resume_a_skip_and_a_roll_back(size, zero, dtype):
    states = results(size, zero, "adamw", dtype)[0]["states"]
    assert [int(state["optimizer/step"]) for state in states] == [0, 1, 2, 3]
    for rank in results(size, zero, "disturbed", dtype):
        assert_same(rank["loaded"], states[1])
        assert_same(rank["resumed"], states[3])
        assert_same(rank["rolled back"], states[3])


@every_layout
def test_state_from_another_layout_continues_the_same_run(size, zero):
    for weights in results(size, zero, "moved"):
        assert_same(weights, plain("adamw")[0], atol=1e-5)


@every_layout
def test_inference_and_gathered_calls_see_the_trained_weights(size, zero):
    weights = plain("adamw", 2)[0]
    net = net_with(weights)
    for index, rank in enumerate(results(size, zero, "disturbed")):
        scores = [net([row])[0] for row in rows_of(0)[:2][index::size]]
        assert_same(rank["scores"], scores, atol=1e-4)
        assert_same(rank["scores inside"], rank["scores"])
        assert_same(rank["samples"], [net(rows_of(0))[0]] * (2 * index + 1), atol=1e-4)
        assert_same(rank["weights inside"], weights, atol=1e-5)
        assert rank["elements"] == (0 if zero == 3 and size > 1 else net.up.weight.numel())


@every_layout_and_dtype
def test_loading_weights_leaves_the_optimizer_alone(size, zero, dtype):
    net = Net(seed=2)
    expected = dict(results(size, zero, "adamw", dtype)[0]["states"][3])
    for name, p in net.named_parameters():
        expected[f"weights/{name}"] = p.detach().clone() if p.requires_grad else p.to(dtype).float()
    net.to(dtype).requires_grad_(False)
    for index, rank in enumerate(results(size, zero, "disturbed", dtype)):
        state, scores = rank["replaced"]
        assert_same(state, expected)
        assert_same(scores, [net([row])[0] for row in rows_of(0)[:2][index::size]], atol=1e-4)


@pytest.fixture
def mesh():
    return local_mesh(torch.device("cpu"))


def test_backends_share_a_process_without_meeting(mesh):
    backends = {name: start(mesh, zero, OPTIMIZERS[name]) for zero, name in enumerate(OPTIMIZERS, 1)}
    for step in range(3):
        for name, backend in backends.items():
            train(backend, mesh, OPTIMIZERS[name], step)
        start(mesh, 0, SGD)  # one that comes and goes
    for name, backend in backends.items():
        assert_same(dict(backend.weights()), plain(name)[0], atol=1e-5)


def survivors(mesh, layouts):
    gc.freeze()  # Python 3.12 starts with frozen objects; this tests that case on every version
    references = []
    for zero, dtype in layouts:
        backend = start(mesh, zero, ADAMW, dtype)
        train(backend, mesh, ADAMW, 0)
        moments = [state["exp_avg"] for state in backend._optimizer.state.values()]
        references += [(zero, dtype, weakref.ref(x)) for x in (backend.module.up.weight, *moments)]
        del backend, moments
    gc.collect()
    gc.collect()  # what the first one's finalizers let go
    return {(zero, dtype) for zero, dtype, reference in references if reference() is not None}


def test_a_dropped_backend_frees_its_memory():
    assert run_ranks(survivors, 1, list(itertools.product(range(4), (FP32, BF16)))) == [set()]


def test_a_failed_update_leaves_no_gradient_behind(mesh):
    backend = start(mesh, 0, SGD)
    with pytest.raises(ValueError, match="at least one array"):
        passes.update(backend, [rows_of(0), []], lambda out: out[0].sum(), DUMMY, 1.0)
    train(backend, mesh, SGD, 0)
    assert_same(dict(backend.weights()), plain("sgd", 1)[0], atol=1e-5)


def test_the_norm_of_a_large_gradient_does_not_drift(mesh):
    module = nn.Embedding(8192, 1024, _weight=torch.zeros(8192, 1024))
    backend = start(mesh, 0, SGD, module=module)
    update = passes.update(backend, [torch.arange(8192)], lambda out: out.sum() * 0.1, None, 0.0)
    assert update.grad_norm == pytest.approx(0.1 * math.sqrt(8192 * 1024), rel=1e-5)


def test_state_that_does_not_fit_is_refused_by_name(mesh):
    backend = start(mesh, 0, ADAMW)
    state = dict(backend.state())
    with pytest.raises(Refused, match=r'lacks "optimizer/up\.bias/exp_avg"'):
        backend.load_state({key: value for key, value in state.items() if key != "optimizer/up.bias/exp_avg"})
    with pytest.raises(Refused, match='unknown "weights/extra"'):
        backend.load_state({**state, "weights/extra": torch.zeros(1)})
    with pytest.raises(Refused, match=r'"weights/norm.bias" has shape \[1\], but this model needs \[7\]'):
        backend.load_state({**state, "weights/norm.bias": torch.zeros(1)})
    with pytest.raises(Refused, match=r'no weight "norm\.bais"; did you mean "norm\.bias"'):
        backend.load_weights([("norm.bais", torch.zeros(WIDTH))])
    backend.load_state({**state, "role/count": torch.zeros(1)})


def test_what_cannot_train_is_refused(mesh):
    with pytest.raises(Refused, match="no weights to train"):
        start(mesh, 0, SGD, module=Net().requires_grad_(False))
    with pytest.raises(Refused, match="float32 or bfloat16"):
        start(mesh, 0, SGD, torch.float16)
    backend = start(mesh, 0, SGD)
    with backend.gathered():
        with pytest.raises(RuntimeError, match="inside `gathered"):
            train(backend, mesh, SGD, 0)
        with pytest.raises(RuntimeError, match="inside `gathered"):
            backend.load_weights([])


def held_for_backward(mesh):
    """The largest storage that a forward pass keeps alive, in elements."""
    module = nn.Sequential(nn.Linear(4, 400), nn.Linear(400, 400), nn.Linear(400, 1))
    backend, saved, sizes = start(mesh, 3, SGD, module=module), [], []

    def loss(output):
        sizes.extend(tensor.untyped_storage().nbytes() // 4 for tensor in saved)
        return output.sum()

    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        passes.update(backend, [torch.ones(1, 4)], loss, None, 0.1)
    return max(sizes)


def test_zero_3_does_not_keep_whole_matrices_for_the_backward_pass():
    assert max(run_ranks(held_for_backward, 2)) < 400 * 400


def abandoned(mesh):
    start(mesh, 3, SGD, module=Scale())  # the first start is the slow one
    mesh.barrier()
    backend = DeepSpeedBackend(Scale(), SGD, zero=3, mesh=mesh, dtype=FP32, timeout_seconds=1)
    if mesh.rank:
        return None
    with pytest.raises(RuntimeError, match="Timed out") as error:
        dict(backend.weights())
    return str(error.value)


def test_a_collective_that_a_peer_never_joins_ends_at_the_timeout():
    assert "1000ms" in run_ranks(abandoned, 2)[0]


def noise(mesh, folder):
    """Runs every stage, and returns what that printed and the programs that it started."""
    programs = []
    sys.addaudithook(lambda event, args: event == "subprocess.Popen" and programs.append(args[1]))
    with open(folder / str(mesh.rank), "w+") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
        for zero, dtype in itertools.product(range(4), (FP32, BF16)):
            backend = start(mesh, zero, ADAMW, dtype)
            train(backend, mesh, ADAMW, 0)
            train(backend, mesh, ADAMW, 0, DUMMY)
        sys.stdout.flush()
        output.seek(0)
        return output.read(), programs


def test_no_stage_prints_or_runs_a_compiler(tmp_path):
    assert run_ranks(noise, 2, tmp_path) == [("", [])] * 2


def start_twice_and_restore(mesh):
    """Each round begins without the variables and warnings filters that the one before has set."""
    rounds = []
    for _ in range(2):
        with mock.patch.dict(os.environ), warnings.catch_warnings(record=True) as shown:
            for name in ("DS_ACCELERATOR", "LOCAL_RANK", "LOCAL_SIZE"):
                os.environ.pop(name, None)
            warnings.simplefilter("always", FutureWarning)
            backend = start(mesh, 3, SGD, settings={"zero_optimization": {"offload_optimizer": {"device": "cpu"}}})
            train(backend, mesh, SGD, 0)
            rounds.append((dict(backend.weights()), [str(w.message) for w in shown if w.category is FutureWarning]))
    return rounds


def test_a_backend_starts_again_after_the_environment_and_the_warnings_filters_are_restored():
    for weights, shown in run_ranks(start_twice_and_restore, 1)[0]:
        assert_same(weights, plain("sgd", 1)[0], atol=1e-5)
        assert not shown


LOCAL_UPDATE = """
import sys, torch
from chatflow.parallel.rendezvous import local_mesh
from tests.training import passes
from tests.training.test_deepspeed import SGD, start

mesh = local_mesh(torch.device(sys.argv[1]))
for dtype in (torch.float32, torch.bfloat16):
    module = torch.nn.Linear(4, 1, bias=False, device=mesh.device)
    before = module.weight.detach().to("cpu", copy=True)
    backend = start(mesh, 0, SGD, dtype, module)
    ones = torch.ones(1, 4, dtype=dtype, device=mesh.device)
    update = passes.update(backend, [ones, ones], lambda out: out.float().sum(), ones, 0.5)
    torch.testing.assert_close(update.grad_norm, 4.0)
    torch.testing.assert_close(dict(backend.weights())["weight"], before - 1)
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_update_on_a_local_mesh(device):
    # DeepSpeed serves one kind of device in a process.
    subprocess.run([sys.executable, "-c", LOCAL_UPDATE, device], cwd=Path(__file__).parents[2], check=True)


def test_importing_the_backend_does_not_import_deepspeed_or_transformers():
    code = "import sys, chatflow.training.deepspeed.backend, chatflow.parallel.rendezvous; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"deepspeed", "transformers"} & set(modules.split())


def test_deepspeed_starts_without_mlflow_and_leaves_it_importable():
    code = "import sys, chatflow.training.deepspeed.startup as s; s.import_deepspeed('cpu'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {"deepspeed", "mlflow"} & set(modules.split()) == {"deepspeed"}


@pytest.mark.parametrize(("micro_batches", "expected"), [(1, [False]), (3, [True] * 3)])
def test_gradients_that_outlive_a_pass_get_their_memory_before_any_activation(mesh, micro_batches, expected):
    backend, allocated = start(mesh, 0, SGD), []
    backend.module.register_forward_pre_hook(lambda net, _: allocated.append(net.up.weight.grad is not None))
    for _ in range(2):
        passes.update(backend, [[row] for row in rows_of(0)[:micro_batches]], lambda out: out[0].sum(), DUMMY, 0.1)
    assert allocated == expected * 2
