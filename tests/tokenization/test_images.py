"""Chats with images as ids, against each family's own processor."""

import json
import shutil
from dataclasses import replace
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from chatflow.config.schema import DataConfig
from chatflow.data.image_processor import ImageProcessor
from chatflow.data.image_tokens import ImageToken, placed_images
from chatflow.data.images import images_in
from chatflow.models.vision.families import VISION_FAMILIES as MODEL_FAMILIES
from chatflow.records.errors import Refused
from chatflow.tokenization.audit import audit, spells_control_token
from chatflow.tokenization.examples import encode_row, encode_text
from chatflow.tokenization.image_layouts import LAYOUTS
from chatflow.tokenization.spelled_tools import spelled_out
from chatflow.tokenization.tokenizer import Tokenizer
from chatflow.tokenization.truncation import example_length
from scripts.harness.vision import IMAGE_ID, VISION_FAMILIES, picture
from tests.chats import tool_call
from tests.processors import plain_ids, plain_processor, said

WIDE, TALL, SQUARE, THIN = picture(0, 24, 16), picture(1, 16, 40), picture(2, 9, 9), picture(3, 70, 5)
CHATS = [
    [said("user", WIDE, "what is it?")],
    [said("user", "look: ", TALL)],
    [said("system", "be brief"), said("user", SQUARE, THIN, "\nand\n", SQUARE, " these?")],
    [said("user", "no image")],
    [said("user", WIDE), said("assistant", "a cat"), said("user", "and\n", TALL, "\nthis?")],
]
RELEASED_TEMPLATES = {
    "idefics3": "idefics3",
    "smolvlm": "smolvlm",
    "qwen2_5_vl": "qwen2_5_vl",
    "qwen3_vl": "qwen3_vl",
    "qwen3_5": "qwen3_5_think",
    "gemma3": "gemma3",
}
families = pytest.mark.parametrize("name", VISION_FAMILIES)


class Unreadable:
    def read(self):
        raise AssertionError("an image was read")


def seeing(path, **options):
    return Tokenizer.load(path, DataConfig(train="-", image_processor_kwargs=options), with_vision=True)


def with_released_template(path, name, to):
    """A copy of the folder whose processor, and not its tokenizer, has the family's real chat template."""
    source = Path(find_spec("trl").origin).with_name("chat_templates") / f"{RELEASED_TEMPLATES[name]}.jinja"
    shutil.copytree(path, to, dirs_exist_ok=True)
    (to / "chat_template.json").write_text(json.dumps({"chat_template": source.read_text()}))
    processor = plain_processor(to)
    processor.chat_template = source.read_text()
    return seeing(to), processor


def assert_placed(ids, chat):
    """Every placeholder belongs to the right image, and counts that image's features from 0."""
    placed = placed_images(ids)
    assert [each.image for each in placed] == list(images_in(chat))
    assert [int(at) for each in placed for at in each.places] == [at for at, id_ in enumerate(ids) if id_ == IMAGE_ID]
    assert all([ids[at].index for at in each.places] == list(range(len(each.places))) for each in placed)


def trained_texts(tokenizer, tokens, mask):
    runs = groupby(zip(tokens, mask, strict=True), key=lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run], special=True) for trained, run in runs if trained]


def test_every_family_that_reads_images_has_a_layout():
    assert LAYOUTS.keys() == MODEL_FAMILIES.keys()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in VISION_FAMILIES),
        *((name, {"do_image_splitting": False}) for name in ("idefics3", "smolvlm")),
        ("idefics3", {"size": {"longest_edge": 48}}),  # whose third row and column have no tokens of their own
        ("qwen2_5_vl", {"max_pixels": 4 * 64}),
    ],
)
def test_prompts_have_the_processors_ids(vision_model, name, options):
    tokenizer, processor = seeing(vision_model(name), **options), plain_processor(vision_model(name), **options)
    expected = [plain_ids(processor, chat, add_generation_prompt=True) for chat in CHATS]
    for chat, ids in zip(CHATS, expected, strict=True):
        assert tokenizer.encode_prompt(chat) == tokenizer.encode_prompt(chat, 1000, context=1000) == ids
        assert_placed(tokenizer.encode_prompt(chat), chat)
    assert tokenizer.count_tokens(list(map(tokenizer.render, CHATS))) == list(map(len, expected))


@pytest.mark.needs("trl")
@families
def test_the_processors_own_template_writes_prompts_and_examples(vision_model, tmp_path, name):
    tokenizer, processor = with_released_template(vision_model(name), name, tmp_path)
    for chat in CHATS:
        assert tokenizer.encode_prompt(chat) == plain_ids(processor, chat, add_generation_prompt=True)
    rest = [said("assistant", "a cat"), said("user", "and ", TALL, " this?"), said("assistant", "a dog")]
    [(tokens, mask)] = encode_row(tokenizer, {"prompt": CHATS[0], "completion": rest}, ["completion"])
    whole = plain_ids(processor, CHATS[0] + rest)
    assert tokens[: len(whole)] == whole  # and an end token, where the template's is not the tiny model's
    assert_placed(tokens, CHATS[0] + rest)
    first, second = trained_texts(tokenizer, tokens, mask)
    assert first.strip().startswith("a cat<") and "a dog<" in second and "this" not in first + second
    assert Tokenizer.load(tmp_path).hf.chat_template != tokenizer.hf.chat_template  # in a run on text


@pytest.mark.needs("trl")
@pytest.mark.parametrize("name", ["smolvlm", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3"])
def test_an_example_keeps_the_image_that_a_tool_returned(vision_model, tmp_path, name):
    tokenizer, _ = with_released_template(vision_model(name), name, tmp_path)
    calling = said("assistant", "", tool_calls=[tool_call("zoom", 1, at="left")])
    rest = [calling, said("tool", "seen: ", TALL, name="zoom"), said("assistant", "a dog")]
    [(tokens, mask)] = encode_row(tokenizer, {"prompt": CHATS[0], "completion": rest}, ["completion"])
    assert_placed(tokens, CHATS[0] + rest)
    call, answer = trained_texts(tokenizer, tokens, mask)
    assert "zoom" in call and "a dog" in answer and "seen" not in call + answer
    assert all("drops" not in warning for warning in audit(tokenizer, CHATS[0], [rest]))


@pytest.mark.parametrize(
    "options", [{}, {"size": {"longest_edge": 75}}, {"do_resize": False}, {"size": {"height": 20, "width": 50}}]
)
def test_tiles_are_counted_as_the_processor_cuts_them(vision_model, options):
    processor = ImageProcessor.load(vision_model("idefics3"), options)
    for width, height in np.random.default_rng(0).integers(3, 90, (40, 2)).tolist():
        made = processor.hf([[Image.new("RGB", (width, height))]], return_row_col_info=True)
        assert processor.tiles(replace(WIDE, width=width, height=height)) == (made["rows"][0][0], made["cols"][0][0])


@families
def test_no_image_is_read_and_decoded_text_has_a_placeholder_for_each_run(vision_model, name):
    tokenizer = seeing(vision_model(name), **({"do_image_splitting": False} if name in ("idefics3", "smolvlm") else {}))
    ids = tokenizer.encode_prompt([said("user", replace(TALL, source=Unreadable()), "hi")])
    assert ids.count(IMAGE_ID) > 1
    assert tokenizer.decode(ids, special=True).count(VISION_FAMILIES[name].tokens[0]) == 1


@families
def test_both_examples_of_a_pair_have_the_prompts_images_and_train_only_text(vision_model, name):
    tokenizer, processor = seeing(vision_model(name)), plain_processor(vision_model(name))
    row = {"prompt": CHATS[2], "chosen": "good", "rejected": [said("assistant", "bad")]}
    for (tokens, mask), text in zip(encode_row(tokenizer, row, ["chosen", "rejected"]), ("good", "bad"), strict=True):
        assert tokens == plain_ids(processor, [*CHATS[2], said("assistant", text)])
        assert trained_texts(tokenizer, tokens, mask) == [f"{text}<|im_end|>"]
        assert_placed(tokens, CHATS[2])


@families
def test_text_that_spells_a_placeholder_stays_text(vision_model, name):
    tokenizer = seeing(vision_model(name))
    spelled = " ".join(tokenizer.image_layout.reserved.values())
    alone = tokenizer.encode_prompt([said("user", WIDE)]).count(IMAGE_ID)
    for prompt, count in ((spelled, 0), ([said("user", spelled)], 0), ([said("user", spelled, WIDE, spelled)], alone)):
        ids = tokenizer.encode_prompt(prompt)
        assert ids.count(IMAGE_ID) == count and spelled in tokenizer.decode(ids)
        assert tokenizer.count_tokens([tokenizer.render(prompt)]) == [len(ids)]
        [(tokens, mask)] = encode_row(tokenizer, {"prompt": prompt, "completion": f" {spelled}"}, ["completion"])
        assert tokens.count(IMAGE_ID) == count and trained_texts(tokenizer, tokens, mask) == [f" {spelled}<|im_end|>"]
        assert any("is read as text" in warning for warning in audit(tokenizer, prompt, []))
        assert spells_control_token(tokenizer, [prompt]) is None
    assert IMAGE_ID in Tokenizer.load(vision_model(name)).encode_prompt(spelled)  # in a run on text


@families
def test_truncation_cuts_text_and_whole_turns_but_no_image(vision_model, name):
    tokenizer, processor = seeing(vision_model(name)), plain_processor(vision_model(name))
    chat = [said("user", WIDE, "old"), said("assistant", "ok"), said("user", "0123456789", TALL, "9876543210")]
    whole, bare = len(tokenizer.encode_prompt(chat)), len(tokenizer.encode_prompt([said("user", TALL, "0")]))
    for limit, kept in (
        (whole, chat),
        (whole - 1, chat[2:]),
        (bare + 12, [said("user", "789", TALL, "9876543210")]),
        (bare + 2, [said("user", TALL, "210")]),
    ):
        assert tokenizer.encode_prompt(chat, limit) == plain_ids(processor, kept, add_generation_prompt=True)
        assert_placed(tokenizer.encode_prompt(chat, limit), kept)
    with pytest.raises(Refused, match="an image is never cut"):
        tokenizer.encode_prompt(chat, bare - 1)


@families
def test_an_example_over_the_context_ends_before_an_image_and_its_frame(vision_model, name):
    tokenizer = seeing(vision_model(name))
    rest = [said("assistant", "one"), said("user", TALL), said("assistant", "two")]
    [(tokens, mask)] = encode_row(tokenizer, {"prompt": CHATS[0], "completion": rest}, ["completion"])
    places = placed_images(tokens)[1].places
    for context in range(places[0] - 2, places[-1] + 3):
        kept = tokens[: example_length(tokens, mask, int(context))]
        assert tokenizer.decode(kept, special=True).endswith("one<|im_end|>")
    assert example_length(tokens, mask, len(tokens)) == len(tokens)


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl"])
def test_a_far_too_long_text_between_images_is_abridged_around_them(vision_model, name):
    tokenizer, words = seeing(vision_model(name)), [f"word {number} " * 9 for number in range(700)]
    chat = [said("user", *(part for text in words for part in (text, TALL)))]
    text, keep = tokenizer.render(chat), 100
    whole, short = tokenizer.encode_sequel(text, None, [TALL]), tokenizer.encode_sequel(text, keep, [TALL])
    assert len(short) < len(whole) / 2 and (short[:keep], short[-keep:]) == (whole[:keep], whole[-keep:])
    assert len({len(each.places) for each in placed_images(short)}) == 1
    assert tokenizer.hf.decode(short).isascii()  # so no part of a mark is left


@families
def test_what_follows_a_turn_is_the_end_of_the_whole_chat(vision_model, name):
    tokenizer, chat = seeing(vision_model(name)), CHATS[4]
    ids = tokenizer.encode_sequel(tokenizer.render(chat).partition("a cat")[2], images=[TALL])
    assert ids == plain_ids(plain_processor(vision_model(name)), chat, add_generation_prompt=True)[-len(ids) :]
    assert_placed(ids, chat[2:])


def test_a_tools_image_stays_in_place_where_results_are_spelled_out():
    results = [said("tool", "a ", WIDE), said("tool", TALL, " b")]
    between = "\n</tool_response>\n<tool_response>\n"
    assert spelled_out(results, None) == [
        said("user", "<tool_response>\na ", WIDE, between, TALL, " b\n</tool_response>")
    ]


def test_a_classifier_scores_the_text_alone(shelf):
    tokenizer = Tokenizer.load(shelf.classifier)
    assert encode_text(tokenizer, CHATS[0], "yes") == encode_text(tokenizer, [said("user", "what is it?")], "yes")


def test_what_a_model_cannot_be_given_is_refused(vision_model, shelf, tmp_path):
    qwen = seeing(vision_model("qwen3_vl"))
    dropping = seeing(vision_model("qwen3_vl"))
    dropping.hf.chat_template = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    shutil.copytree(vision_model("gemma3"), tmp_path / "bare", ignore=shutil.ignore_patterns("*processor_config.json"))
    for tokenizer, prompt, cause in (
        (seeing(shelf.lm), CHATS[0], "reads none"),
        (Tokenizer.load(vision_model("qwen3_vl")), CHATS[0], "reads none"),
        (dropping, [said("system", WIDE), said("user", "hi")], '0 times for the 1 images .* role "system"'),
        (qwen, [said("user", replace(WIDE, width=900, height=2))], "cannot take an image of 900 × 2"),
        (qwen, [{"role": "user", "content": [{"type": "image"}]}], "without an image"),
        (qwen, [{"role": "user", "content": [{"type": "video", "video": "a.mp4"}]}], '"video" without an image'),
        (seeing(vision_model("gemma3"), do_pan_and_scan=True), CHATS[0], "do_pan_and_scan"),
        (seeing(tmp_path / "bare"), CHATS[0], "cannot load the image processor"),
    ):
        with pytest.raises(Refused, match=cause):
            tokenizer.encode_prompt(prompt)
    with pytest.raises(Refused, match="learns to write only text"):
        encode_row(qwen, {"prompt": CHATS[0], "completion": [said("assistant", "so: ", TALL)]}, ["completion"])
    assert ImageToken not in map(type, qwen.encode_prompt(CHATS[3]))
