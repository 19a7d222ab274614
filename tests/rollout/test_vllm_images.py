"""Rows with images in vLLM: what its process is sent, on a stand-in, and its log-probs, on the real one."""

import os
import shutil
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import torch

from chatflow.models.language import LanguageModel
from chatflow.models.vision.families import VisionSettings
from chatflow.parallel.direct import Offer, libraries
from chatflow.records.errors import Refused
from chatflow.rollout.engine import EngineSetup, Rollout
from chatflow.rollout.vllm.arguments import vllm_arguments, with_tower
from chatflow.rollout.vllm.child import PYTHON, ChildProcess
from chatflow.rollout.vllm.engine import VllmEngine
from chatflow.rollout.vllm.stored_layout import read_sync_names
from scripts.harness.families import load_plain
from scripts.harness.runs import weights
from scripts.harness.vision import IMAGE_ID, plain_pixels
from tests.engines import ALONE, needs_vllm, vllm_config
from tests.models.reference import CPU
from tests.models.vision.image_rows import PICTURES
from tests.rollout.with_images import FIVE, PARAMS, decode, image_gap, image_requests, two_turns, wide_model

FROZEN, TRAINED = VisionSettings(), VisionSettings(trained=True)


class Recorded(VllmEngine):
    """It records the commands that go to the child process."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.commands, self._child.send = [], self._send

    def _send(self, message):
        if isinstance(message, tuple):
            self.commands.append(message)
        ChildProcess.send(self._child, message)

    def sent(self, command):
        return [arguments for name, arguments in self.commands if name == command]


@contextmanager
def started(path, vision, env=None, **engine_args):
    config = vllm_config(path, {"engine_args": engine_args}, {"env": env or {}, "kv_cache_tokens": 1024})
    with closing(Recorded.start(EngineSetup(config, "actor", ALONE, None, None, vision))) as engine:
        yield engine


def synced(path, vision):
    model = LanguageModel.load(path, **CPU, vision=vision).model
    return [(name, weight.detach()) for name, weight in model.named_parameters()]


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-in")
    shutil.copy(Path(__file__).with_name("vllm_stand_in.py"), folder / "vllm.py")
    return {PYTHON: "", "PYTHONPATH": str(folder)}


def test_an_image_is_sent_once_for_all_its_rows_turns_and_syncs_and_is_then_forgotten(vision_model, stand_in):
    path, options = vision_model("idefics3"), {"image_mean": [0.1, 0.2, 0.3]}
    with started(path, VisionSettings(options), stand_in) as engine:
        rows = two_turns(engine, path, between=lambda: (engine.sleep(), engine.load_weights([])))
    digests = sorted(image.digest for image in PICTURES)
    assert sorted(digest for digest, _ in engine.sent("add_image")) == digests
    assert sorted(digest for (each,) in engine.sent("forget_images") for digest in each) == digests
    last_turns = [request for _, new in engine.sent("step") for request in new][-4:]
    for row, request in zip(rows[::2], last_turns, strict=True):
        assert request["tokens"] == row.whole()[:-3].tolist()
        marked = [at + i for _, at, own in request["images"] for i, is_own in enumerate(own) if is_own]
        assert marked == [at for at, token in enumerate(request["tokens"]) if token == IMAGE_ID]
        pixels = [plain_pixels(path, [placed.image], **options)["pixel_values"] for placed in row.images]
        seen = sum(each.square().mean() * placed.places[-1] for each, placed in zip(pixels, row.images, strict=True))
        assert row.logprobs[-1] == pytest.approx(-float(seen))


def test_a_frozen_tower_outlasts_a_sleep_after_a_sync_that_broke_off(vision_model, stand_in):
    path = vision_model("qwen3_vl")
    with started(path, FROZEN, stand_in) as engine:
        offer = Offer(("127.0.0.1", 0), "unused", 2, 1, libraries(torch.device("cpu")), {}, None)
        engine.direct_receiver().prepare(offer)
        engine.sleep()
        engine._child._log.seek(0)
        assert b"asleep at level 1" in engine._child._log.read()


@pytest.mark.parametrize(
    ("name", "engine_args", "message"),
    [
        ("qwen3_vl", {"limit_mm_per_prompt": {"image": 1}}, r"engine_args: a row has 2 image\(s\), and vLLM takes 1"),
        ("qwen3_vl", {"language_model_only": True}, "vLLM takes 0; remove language_model_only"),
        ("gemma3", {}, "attention on a CPU is causal; set engine: builtin"),
    ],
)
def test_images_that_vllm_would_not_read_rightly_are_refused(vision_model, stand_in, name, engine_args, message):
    asked = image_requests(path := vision_model(name))
    with started(path, FROZEN, stand_in, **engine_args) as engine:
        assert len(engine.sample(asked[-1:], PARAMS)[0].tokens) == PARAMS.max_new_tokens
        with pytest.raises(Refused, match=message):
            engine.sample(asked, PARAMS)


def test_vllm_holds_a_tower_only_with_vision_and_leaves_the_pixels_as_they_come(vision_model):
    config = vllm_config(vision_model("qwen3_vl"))
    for_text = vllm_arguments(config, model := config.models["actor"], "cuda", 1)
    seeing = with_tower(for_text, model, VisionSettings({"max_pixels": 256}))
    assert for_text["language_model_only"] and not seeing["language_model_only"]
    assert seeing["mm_processor_kwargs"] == {"max_pixels": 256} and seeing["limit_mm_per_prompt"] == {"video": 0}
    assert seeing["mm_device_do_normalize"] is False


@pytest.mark.parametrize("name", FIVE)
def test_a_sync_with_a_trained_tower_gives_vllm_all_that_the_files_hold(vision_model, name):
    path = vision_model(name)
    given = dict(read_sync_names(path, with_towers=True).apply(synced(path, TRAINED), "cpu"))
    torch.testing.assert_close(given, weights(path), rtol=0, atol=0)


@needs_vllm
@pytest.mark.parametrize(
    ("name", "vision"), [("idefics3", FROZEN), ("idefics3", TRAINED), ("qwen2_5_vl", FROZEN), ("qwen3_vl", TRAINED)]
)
def test_vllm_matches_transformers_before_and_after_a_sync(tmp_path, name, vision):
    if "qwen" in name and subprocess.run([os.environ[PYTHON], "-c", "import torchvision"]).returncode:
        pytest.skip("vLLM's Qwen models import torchvision")
    old, new = (wide_model(tmp_path / str(seed), name, seed) for seed in range(2))
    expected, pairs = load_plain(new), synced(new, vision)
    for key, weight in load_plain(old).named_parameters():
        if not vision.trained and any(part in key for part in ("vis", "connector")):
            expected.get_parameter(key).data = weight.data
    likeliest = torch.linspace(-50, 50, expected.lm_head.in_features)  # at about half of the positions
    expected.lm_head.weight.data[IMAGE_ID] = dict(pairs)["lm_head.weight"][IMAGE_ID] = likeliest
    with started(old, vision) as engine:
        before = two_turns(engine, old)
        engine.sleep()
        engine.load_weights(pairs)
        after = [Rollout(request, PARAMS, engine) for request in image_requests(old, 4)]
        decode(engine, after, lambda: False)
    gaps = image_gap(old, before), image_gap(new, after, expected)
    print(f"largest log-prob differences {gaps[0]:.1e} and {gaps[1]:.1e}")
    assert max(gaps) < 1e-3
