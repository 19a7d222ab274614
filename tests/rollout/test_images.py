"""The built-in engine on rows with images, for each family, against plain transformers."""

from array import array
from dataclasses import replace
from functools import cache

import pytest
import torch
import transformers

from chatflow.data.image_tokens import ImageToken
from chatflow.envs.branches import BranchTurn
from chatflow.models.language import LanguageModel
from chatflow.models.vision.families import VisionSettings
from chatflow.records.errors import Refused
from chatflow.rollout.builtin.engine import BuiltinEngine
from chatflow.rollout.builtin.layout import Span, prefill_passes
from chatflow.rollout.engine import Rollout
from chatflow.rollout.request import SampleRequest
from scripts.harness.families import load_plain
from scripts.harness.ranks import run_ranks
from scripts.harness.vision import IMAGE_ID, picture
from tests.models.reference import CPU
from tests.models.vision.image_rows import PICTURES, loaded, trainable
from tests.rollout.sampled import counting_tokens, tokens
from tests.rollout.simulated_gpu import simulate_gpu
from tests.rollout.with_images import (
    FIVE,
    PARAMS,
    counting_images,
    decode,
    image_gap,
    image_ids,
    image_requests,
    two_turns,
)

each_family = pytest.mark.parametrize("name", FIVE)


@pytest.fixture(scope="module")
def seeing(vision_model):
    return cache(lambda name: LanguageModel.load(vision_model(name), **CPU, vision=VisionSettings()))


@pytest.fixture(scope="module")
def expected(vision_model, seeing):
    """Each family's rows from ample budgets."""
    return cache(lambda name: two_turns(BuiltinEngine(seeing(name), 4096, 512), vision_model(name)))


def assert_same(rows, expected):
    assert [row.tokens for row in rows] == [row.tokens for row in expected]
    for row, other in zip(rows, expected, strict=True):
        assert row.logprobs == pytest.approx(other.logprobs, abs=2e-5)


@each_family
def test_log_probs_match_transformers(vision_model, expected, name):
    rows = expected(name)
    assert [len(row.images) for row in rows] == [2, 1, 2, 1, 3, 2, 1, 0]
    assert image_gap(vision_model(name), rows) < 1e-4


@each_family
@pytest.mark.parametrize(("budget", "prefill"), [(4096, 3), (60, 7), (1, 512)])
def test_chunks_preemption_and_time_slices_change_no_sample(vision_model, seeing, expected, name, budget, prefill):
    engine = BuiltinEngine(seeing(name), budget, prefill)
    assert_same(two_turns(engine, vision_model(name), lambda: False), expected(name))


@each_family
def test_the_kernel_and_graphs_of_a_gpu_change_no_sample(vision_model, seeing, expected, monkeypatch, caplog, name):
    eager = expected(name)
    simulate_gpu(monkeypatch)
    assert_same(two_turns(BuiltinEngine(seeing(name), 4096, 16), vision_model(name)), eager)
    assert not caplog.records


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma3"])
def test_a_gpu_gives_the_log_probs_of_transformers(vision_model, caplog, name):
    path = vision_model(name)
    model = LanguageModel.load(path, device=torch.device("cuda"), dtype=torch.float32, vision=VisionSettings())
    with torch.backends.cudnn.flags(enabled=False):  # it would round the convolution of the patches to TF32
        assert image_gap(path, two_turns(BuiltinEngine(model, 4096, 16), path)) < 1e-4
    assert not caplog.records


@each_family
def test_prompts_share_their_blocks_only_as_far_as_their_images_are_equal(vision_model, seeing, name):
    asked = image_requests(vision_model(name))[:6]
    with counting_tokens(seeing(name)) as fed:
        BuiltinEngine(seeing(name), 4096, 512).sample(asked, replace(PARAMS, max_new_tokens=1))
    first, other, longer = (len(request.prompt) for request in asked[::2])
    shared = 0 if name == "qwen3_5" else (first - 1) // 4 * 4  # a hybrid shares only whole prompts
    assert asked[0].prompt == asked[2].prompt and sum(fed) == longer + first - shared + other


@each_family
def test_a_fork_has_the_images_up_to_where_it_left(vision_model, seeing, name):
    path, engine = vision_model(name), BuiltinEngine(seeing(name), 4096, 512)
    episode, (first, second, tall) = Rollout(SampleRequest([5], (0,)), PARAMS, engine), PICTURES

    def turn(rollout, fork, pictures):
        episode.begin_branch_turn(BranchTurn(rollout, fork, image_ids(path, pictures), 3, (), rollout), None, engine)
        decode(engine, episode.branches)
        return len(episode.branches[rollout].whole())

    one, two, _ = (turn(0, None, [each]) for each in (first, tall, first))
    turn(1, (0, one), [second])
    turn(2, (0, two), [])
    seen = [[placed.image for placed in row.images] for row in episode.branches]
    assert seen == [[first, tall, first], [first, second], [first, tall]]
    assert image_gap(path, episode.branches) < 1e-4


def test_a_lone_last_token_of_an_image_is_not_decoded_as_text(vision_model, seeing):
    path, engine = vision_model("gemma3"), BuiltinEngine(seeing("gemma3"), 4096, 512)
    source, fork = (Rollout(SampleRequest([5], (i,)), replace(PARAMS, max_new_tokens=2), engine) for i in range(2))
    source.in_episode = True
    decode(engine, [source])
    source.begin_turn(image_ids(path, PICTURES[:1]), 2)
    decode(engine, [source])
    fork._copy_beginning(source, 9)
    assert type(fork.tokens[-1]) is ImageToken
    decode(engine, [source, fork])
    assert image_gap(path, [fork]) < 1e-4


def test_a_frozen_tower_encodes_an_image_once_for_all_rows_chunks_and_calls(vision_model, seeing):
    model = seeing("qwen3_vl")
    prompts = [image_ids(vision_model("qwen3_vl"), [picture(seed)]) for seed in (100, 101)]
    asked = [SampleRequest(prompt, (k,)) for prompt in prompts for k in range(4)]
    with counting_images(model) as runs:
        for budget in (4096, 1):
            BuiltinEngine(model, budget, 3).sample(asked, PARAMS)
    assert len(runs) == 2


@pytest.mark.parametrize("name", ["idefics3", "qwen3_5"])
def test_a_trained_tower_encodes_an_image_once_for_each_version_of_its_weights(vision_model, name):
    path = vision_model(name)
    model, plain = LanguageModel.load(path, **CPU, vision=VisionSettings(trained=True)), load_plain(path)
    engine = BuiltinEngine(model, 60, 5)
    paused = Rollout(image_requests(path)[0], PARAMS, engine)
    paused.in_episode = True  # as a partial rollout does, it keeps the cache in use

    def sampled():
        rows = [Rollout(request, PARAMS, engine) for request in image_requests(path)]
        with counting_images(model) as runs:
            decode(engine, [*rows, paused], lambda: False)
        assert len(runs) == len(PICTURES)
        return rows

    assert image_gap(path, before := sampled(), plain) < 1e-4
    with torch.no_grad():
        for key, weight in [*model.named_parameters(), *plain.named_parameters()]:
            weight.mul_(0.5 if "vis" in key else 1)
    engine.reset_cache()
    assert image_gap(path, sampled(), plain) < 1e-4 and image_gap(path, before, plain) > 1e-2


def test_a_placeholder_is_never_sampled_however_likely(vision_model):
    path = vision_model("qwen2_5_vl")
    model, plain = LanguageModel.load(path, **CPU, vision=VisionSettings()), load_plain(path)
    with torch.no_grad():
        for head in (model.model.lm_head, plain.lm_head):  # one of the two is far ahead at each position
            head.weight[IMAGE_ID : IMAGE_ID + 2] = torch.linspace(-50, 50, 32) * torch.tensor([[1], [-1]])
    engine = BuiltinEngine(model, 4096, 512)
    rows = [
        Rollout(request, replace(PARAMS, temperature=t), engine) for request in image_requests(path, 1) for t in (0, 1)
    ]
    decode(engine, rows)
    assert {IMAGE_ID, IMAGE_ID + 1}.isdisjoint(token for row in rows for token in row.tokens)
    assert image_gap(path, rows, plain) < 1e-4


def test_a_model_without_vision_refuses_images(vision_model, llama):
    with pytest.raises(Refused, match="a row has images, and this model reads only text"):
        BuiltinEngine(llama, 4096, 512).sample(image_requests(vision_model("gemma3")), PARAMS)


@pytest.mark.parametrize(
    ("budget", "sizes"), [(1, [1, 1, 4, 1, 4, 1]), (3, [2, 4, 1, 4, 1]), (5, [2, 4, 5, 1]), (7, [6, 6]), (11, [6, 6])]
)
def test_only_an_indivisible_run_exceeds_the_budget_of_a_pass(budget, sizes):
    passes = list(prefill_passes([Span([0] * 12, 0, 12, array("i"))], budget, lambda _: [range(2, 6), range(7, 11)]))
    assert [(len(part.tokens), ended) for (part,), ended in passes[:-1]] == [(size, 0) for size in sizes[:-1]]
    assert (len(passes[-1][0][0].tokens), passes[-1][1]) == (sizes[-1], 1)


def sample_split(mesh, degrees, cases):
    results = []
    for path, trained in cases:
        load = trainable if trained else loaded
        model = load(path, mesh, parallel=degrees, train_vision=trained)
        engine = BuiltinEngine(model.network, 4096, 16, whole_weights=model.gathered)
        if mesh.dp_rank:  # a replica without images must not wait for one that has some
            results.append(tokens(engine.sample(image_requests(path)[-1:], PARAMS)))
            with engine.running():  # which all ranks enter as often as `two_turns` does
                continue
        results.append(two_turns(engine, path))
    return results


@pytest.mark.parametrize("degrees", [{"tp": 2}, {"pp": 2}, {"zero": 3}, {"cp": 2}, {"ep": 2}], ids=str)
def test_a_model_that_is_split_over_ranks_gives_the_same_samples(vision_model, expected, degrees):
    ((kind, size),) = degrees.items()
    names = {"zero": ["qwen3_vl", "gemma3"], "cp": ["gemma3"], "ep": ["qwen3_5_moe"]}.get(kind, FIVE)
    if kind in ("tp", "pp") and transformers.__version__.startswith("5.17."):  # it declares no plans for Qwen3-VL
        names = [name for name in names if name != "qwen3_vl"]
    cases = [(vision_model(name), kind == "zero") for name in names]
    first, _ = run_ranks(sample_split, 2, degrees, cases, **({} if kind == "zero" else {kind: size}))
    for name, rows in zip(names, first, strict=True):
        assert_same(rows, expected(name))
