"""A text that is far too long gives the tokens that it would give whole, and is never tokenised whole."""

import random
import string

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import chatflow as cf
from chatflow.cli.main import main
from chatflow.envs.results import cut_results
from chatflow.tokenization import long_text
from chatflow.tokenization.examples import encode_row, encode_text
from chatflow.tokenization.tokenizer import Tokenizer
from scripts.harness.runs import samples, write_rows
from scripts.harness.tiny import classifier_tokenizer, tiny_tokenizer

LIMIT = 60
SIZE = 60_000


def prose(size, seed=0):
    return "".join(random.Random(seed).choices(string.ascii_lowercase + "      é\n.", k=size))


def merging_tokenizer():
    """Its tokens in a run of "x" or of digits depend on where the run began."""
    merges = [("x", "x"), ("xx", "xx"), ("xxxx", "xxxx"), ("Ġ", "x"), ("7", "7"), ("77", "7")]
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet()) + [a + b for a, b in merges]
    backend = Backend(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(tiny_tokenizer())


@pytest.fixture
def as_if_whole(monkeypatch):
    def call(function):
        with monkeypatch.context() as patch:
            patch.setattr(long_text, "_is_long", lambda text, tokens: False)
            return function()

    return call


@pytest.fixture
def sizes(monkeypatch):
    """The characters of each text that transformers tokenises."""
    seen, call, count = [], PreTrainedTokenizerFast.__call__, Tokenizer.count_tokens
    monkeypatch.setattr(
        PreTrainedTokenizerFast,
        "__call__",
        lambda hf, text, **options: seen.append(len(text)) or call(hf, text, **options),
    )
    monkeypatch.setattr(Tokenizer, "count_tokens", lambda own, texts: seen.extend(map(len, texts)) or count(own, texts))
    return seen


@pytest.mark.parametrize(
    "text", [prose(SIZE), "a " + "x" * 130_003, prose(SIZE // 2) + " " + "x" * 70_005, "7" * 130_001], ids=range(4)
)
def test_both_ends_keep_their_tokens(text):
    tokenizer = Tokenizer(merging_tokenizer())
    short = tokenizer.abridged(text, LIMIT)
    whole, ids = tokenizer.encode_bare(text), tokenizer.encode_bare(short)
    assert len(short) < len(text) - 40_000
    assert (ids[:LIMIT], ids[-LIMIT:]) == (whole[:LIMIT], whole[-LIMIT:])


@pytest.mark.parametrize("filler", [" ", "z"])
def test_a_long_text_of_few_tokens_fits(filler, sizes):
    tokenizer = Tokenizer(classifier_tokenizer())
    text, short = (f"ab {filler * count} cd" for count in (2_000_000, 200))
    assert tokenizer.tokens_if_over(text, LIMIT) is None
    assert encode_text(tokenizer, text, "e", LIMIT) == encode_text(tokenizer, short, "e", LIMIT)
    assert max(sizes) < 200_000


def chat(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def test_truncation_gives_the_tokens_of_the_whole_prompt(tokenizer, as_if_whole):
    two = chat(prose(SIZE, 1), "yes", prose(SIZE // 2, 2))
    many = chat(*(prose(200, seed) for seed in range(121)))
    for prompt in (prose(SIZE), chat(prose(SIZE // 3)), many, *map(tokenizer.render, (two, two[::-1], many))):
        expected = as_if_whole(lambda: tokenizer.encode_prompt(prompt, 2 * LIMIT))  # noqa: B023
        assert tokenizer.encode_prompt(prompt, 2 * LIMIT) == expected


@pytest.mark.parametrize("as_chat", [False, True])
def test_an_example_keeps_both_ends_with_their_masks(tokenizer, as_if_whole, as_chat):
    completion = chat("", prose(SIZE), "and?", "so")[1:] if as_chat else prose(SIZE)
    row = {"prompt": chat("ask") if as_chat else prose(SIZE, 1), "completion": completion}
    (example,) = encode_row(tokenizer, row, ["completion"], 30, LIMIT)
    (whole,) = as_if_whole(lambda: encode_row(tokenizer, row, ["completion"], 30, LIMIT))
    assert len(example[0]) < len(whole[0]) / 3
    assert [(each[:LIMIT], each[-LIMIT:]) for each in example] == [(each[:LIMIT], each[-LIMIT:]) for each in whole]


HUGE = "some words, " * 100_000


def test_a_tools_result_is_read_only_as_far_as_there_is_room(tokenizer, sizes):
    (cut,) = cut_results(tokenizer, [HUGE], 10**9, LIMIT, lambda texts: len(texts[0]))
    assert cut.startswith("some words") and len(cut) <= LIMIT and max(sizes) < 100_000


@pytest.mark.parametrize("prompt", [HUGE, chat(HUGE)], ids=["text", "chat"])
def test_check_refuses_drops_or_truncates_a_huge_prompt(shelf, tmp_path, sizes, capsys, prompt):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt}, {"prompt": "short"}])
    command = ["check", write_rows(tmp_path / "config.yaml", [shelf.ppo(tmp_path / "run", data={"train": rows})])]
    assert [main([*command, f"data.long_prompts={mode}"]) for mode in ("error", "drop", "truncate")] == [2, 0, 0]
    errors = capsys.readouterr().err
    assert "rows.jsonl:1: this prompt has about " in errors and "are dropped" in errors and "are truncated" in errors
    assert max(sizes) < 100_000


def test_a_run_tokenises_no_huge_text(shelf, tmp_path, sizes):
    class Flood(cf.Env):
        def start(self, row):
            return HUGE if row["sample_index"] else None

        def step(self, text):
            return HUGE, 1.0

    def flow(models, batch):
        models.reward.score(models.actor.encode(batch, "chosen", "rejected"))
        models.actor.generate(batch, n=2, env=Flood)

    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "ask", "chosen": HUGE, "rejected": "no"}])
    config = shelf.ppo(tmp_path / "run", steps=1, data={"train": rows, "prompts_per_step": 1})
    cf.run(config, flow, local=True)
    first, second = samples(tmp_path / "run")
    assert (first["finish_reason"], second["finish_reason"]) == ("length", "error")
    assert "the model's context is 256" in second["env_error"] and max(sizes) < 100_000
    with pytest.raises(cf.RunFailed, match="actor: a prompt has about"):
        cf.run(
            config | {"output_dir": tmp_path / "built"},
            lambda models, batch: models.actor.generate(batch, prompt=HUGE),
            local=True,
        )
    assert max(sizes) < 100_000
