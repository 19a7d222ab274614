"""Models that read images, split over ranks, against plain transformers."""

import pytest

from scripts.harness.ranks import run_ranks
from scripts.harness.vision import VISION_FAMILIES
from tests.models.vision.image_rows import assert_matches_plain, score_update_and_export

FIVE = [name for name in VISION_FAMILIES if name != "smolvlm"]
LAYOUTS = {
    "zero": (
        {},
        [(name, 3, True) for name in FIVE] + [("qwen3_vl", 2, True), ("gemma3", 1, True), ("idefics3", 3, False)],
    ),
    "tp": ({"tp": 2}, [(name, 0, True) for name in FIVE] + [("qwen3_5", 0, False)]),
    "pp": ({"pp": 2}, [(name, 0, False) for name in FIVE]),
    "cp": ({"cp": 2}, [("idefics3", 0, False), ("qwen2_5_vl", 0, False), ("qwen3_vl", 3, True), ("gemma3", 0, True)]),
    "ep": ({"ep": 2}, [("qwen3_5_moe", 1, True), ("qwen3_5_moe", 0, False)]),
}
"""For each layout of two ranks, its cases: a family, a ZeRO stage and whether the tower is trained."""


def run_cases(mesh, degrees, cases):
    return [
        score_update_and_export(mesh, path, folder, parallel=degrees | {"zero": zero}, train_vision=trained)
        for path, folder, zero, trained in cases
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_log_probs_and_the_update_match_transformers(vision_model, tmp_path, layout):
    degrees, named = LAYOUTS[layout]
    cases = [(vision_model(name), tmp_path / str(i), *settings) for i, (name, *settings) in enumerate(named)]
    first, second = run_ranks(run_cases, 2, degrees, cases, **degrees)
    for (path, folder, _, trained), own, other in zip(cases, first, second, strict=True):
        assert_matches_plain(path, folder, own + other if layout in ("zero", "ep") else own, trained)
