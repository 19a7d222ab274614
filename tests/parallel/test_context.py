"""Context parallelism: networks against plain transformers, and roles against one rank."""

import pytest
import torch

from chatflow.models.language import LanguageModel
from chatflow.parallel.sharding import Sharding
from scripts.benchmark_context import activation_bytes, peaks
from scripts.harness.driven_roles import combined
from scripts.harness.families import save_family
from scripts.harness.ranks import run_ranks
from scripts.harness.runs import assert_same_update, weights
from tests.models.reference import CPU, assert_close, plain_lm, plain_scores, row, tree_rows, weighted
from tests.roles.test_layouts import ALONE, AS_IF_LARGE, folder, on_one_rank, start_role, three_steps  # noqa: F401

NETWORKS = {  # on three ranks, which divide none of the numbers of heads
    "cut groups": ("llama", {"num_attention_heads": 8, "head_dim": 8}),
    "a rank without heads": ("llama", {"num_attention_heads": 2, "num_key_value_heads": 1}),
    "windows and sinks": ("gpt_oss", {"layer_types": None}),
    "latent attention": ("deepseek_v3", {}),
}
BATCHES = [tree_rows(0), tree_rows(1), [row([5], [6])], [row([5, 6, 7, 8], [9])]]  # some ranks get no token, or no read


def scores_and_gradients(mesh, paths):
    results = []
    for index, path in enumerate(paths):
        network = LanguageModel.load(path, **CPU, activation_checkpointing=bool(index % 2))
        Sharding(network, mesh)
        scores = torch.cat([network(rows, 1.0, "grad") for rows in BATCHES], 1)
        weighted(scores).backward()
        named = network.model.named_parameters()
        results.append((scores.detach(), {name: mesh.context.all_reduce(each.grad) for name, each in named}))
    return results


def test_prefix_trees_on_three_ranks_match_plain_transformers(tmp_path):
    paths = [
        save_family(tmp_path / name, kind, num_hidden_layers=2, **sizes) for name, (kind, sizes) in NETWORKS.items()
    ]
    for path, *ranks in zip(paths, *run_ranks(scores_and_gradients, 3, paths, cp=3), strict=True):
        plain = plain_lm(path)
        expected = torch.cat([torch.stack(list(plain_scores(plain, rows))) for rows in BATCHES], 1)
        weighted(expected).backward()
        for scores, gradients in ranks:
            assert_close(scores, expected)
            assert_same_update({}, gradients, {name: each.grad for name, each in plain.named_parameters()})


LAYOUTS = {  # of four ranks, and the cases with their ZeRO settings
    "dp2": ({}, [("qwen3", 3, AS_IF_LARGE), ("reward", 2, {}), ("frozen", 0, {})]),
    "tp2": ({"tp": 2}, [("llama", 1, {}), ("critic", 0, {})]),
    "pp2": ({"pp": 2}, [("qwen3", 0, {}), ("qwen2", 1, {})]),
}


def each_run(mesh, folder, layout):  # noqa: F811
    return [three_steps(mesh, folder, f"cp-{layout}", *run) for run in LAYOUTS[layout][1]]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_roles_sample_score_train_and_export_as_one_rank_does(folder, layout):  # noqa: F811
    degrees, runs = LAYOUTS[layout]
    for (case, *_), *reports in zip(runs, *run_ranks(each_run, 4, folder, layout, cp=2, **degrees), strict=True):
        ours, expected = combined(reports, 4 if degrees else 2), on_one_rank(folder, case, "cpu")
        torch.testing.assert_close(ours["outputs"], expected["outputs"], rtol=0, atol=1e-4)  # tokens too
        assert ours["metrics"] == pytest.approx(expected["metrics"], rel=1e-4, abs=1e-5)
        if case != "frozen":
            assert_same_update(expected["before"], ours["weights"], expected["weights"])
        for report in reports:
            torch.testing.assert_close(report["weights"], ours["weights"], rtol=0, atol=0)
        torch.testing.assert_close(weights(folder / "cpu" / f"cp-{layout}" / case), ours["weights"], rtol=0, atol=0)


def with_adapters(mesh, folder):  # noqa: F811
    driven = start_role(mesh, folder, "qwen3", 3, AS_IF_LARGE, lora={"rank": 4, "targets": ["k_proj", "down_proj"]})
    before = driven.weights()
    driven.step(1), driven.step(2)
    return before, driven.weights()


def test_adapters_train_as_on_one_rank(folder):  # noqa: F811
    before, expected = with_adapters(ALONE(), folder)
    assert_same_update(before, run_ranks(with_adapters, 2, folder, cp=2)[0][1], expected)


def test_two_ranks_hold_at_most_60_percent_of_a_long_rows_activations_each(tmp_path):
    sizes = {"num_hidden_layers": 2, "num_key_value_heads": 1, "max_position_embeddings": 2048, "sliding_window": 64}
    cases = [(save_family(tmp_path, "mistral", **sizes), checkpointing) for checkpointing in (False, True)]
    for (path, checkpointing), shared in zip(cases, peaks(cases, 2048, cp=2), strict=True):
        assert 0.45 < shared / activation_bytes(ALONE(), path, 2048, checkpointing) <= 0.6
