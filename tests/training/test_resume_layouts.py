"""A run that changes tp, pp, cp, ep and its ZeRO stage at every checkpoint ends as a run on one rank does."""

import random

import torch

from chatflow.parallel.rendezvous import local_mesh
from chatflow.storage.folder import Folder
from scripts.harness.driven_roles import DrivenRole, combined
from scripts.harness.families import save_family
from scripts.harness.ranks import run_ranks
from scripts.harness.runs import assert_same_update
from tests.training.test_checkpoint_shares import restore, save

RANKS = 4
ROUTER_LOSS = {"output_router_logits": True, "router_aux_loss_coef": 0.1}
ADAMW = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}  # its moments must survive too


def drawn_layouts(seed):
    """One for each of three steps, with a ZeRO stage. The first checkpoint is resumed with all four degrees changed."""
    draw = random.Random(seed)
    axes = draw.sample(["tp", "pp", "cp", "ep"], 4)
    return [(dict.fromkeys(pair, 2), draw.randrange(2)) for pair in (axes[:2], axes[2:], axes[1:3])]


def one_step(mesh, path, checkpoints, step, zero):
    driven = DrivenRole(mesh, "policy", path, optimizer=ADAMW, parallel={"zero": zero})
    if step > 1:
        restore(driven.role, Folder(checkpoints) / str(step - 1))
    driven.step(step)
    save(driven.role, Folder(checkpoints) / str(step))
    return driven.report()


def test_a_mixture_resumes_across_changes_of_every_axis(tmp_path):
    path = save_family(tmp_path / "model", "qwen3_moe", num_hidden_layers=2, **ROUTER_LOSS)
    straight = DrivenRole(local_mesh(torch.device("cpu")), "policy", path, optimizer=ADAMW)
    for step, (degrees, zero) in enumerate(drawn_layouts(seed=1), 1):
        before = straight.weights()
        straight.step(step)
        reports = run_ranks(one_step, RANKS, path, str(tmp_path / "checkpoints"), step, zero, **degrees)
        ours = combined(reports, RANKS // degrees.get("ep", 1))
        expected = {key: value for key, value in straight.outputs.items() if key[0] == step}
        torch.testing.assert_close(ours["outputs"], expected, rtol=0, atol=1e-4)  # tokens too
        assert_same_update(before, ours["weights"], straight.weights())
