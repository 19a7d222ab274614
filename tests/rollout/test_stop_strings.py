"""Stop strings end a row where they first show in its text. The reference decodes each whole prefix."""

import numpy as np
import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from chatflow.rollout.stop_strings import StopMatcher, StopStrings, TokenBytes
from chatflow.tokenization.tokenizer import Tokenizer

WORDS = ["the", "end", "</answer>", "né", "答案", "答", "。", "🙂", "🙃", "\n", "\n\n", "Q:", " ", " ", "\xad", "à"]
SPECIAL = ["<|end|>", "<|call|>"]


def byte_level():
    """Its merges give tokens that end inside one character and begin inside another."""
    backend = Backend(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=275, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(["答案。", "案。", "🙂", "🙃", " the end", ">\n"], trainer)
    return backend


def sentencepiece():
    """As Llama 2's: a space belongs to the next word, and a rare character is written as its bytes."""
    merges = [("▁", "t"), ("▁t", "h"), ("▁th", "e"), ("e", "n"), ("en", "d"), ("▁", "end"), ("▁", "▁")]
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁theanswrdQ:</>é答", *map("".join, merges)]
    backend = Backend(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return backend


@pytest.fixture(params=[byte_level, sentencepiece])
def hf(request):
    backend = request.param()
    backend.add_special_tokens(SPECIAL)
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def stopped_after(hf, strings, ids, token_bytes=None):
    matcher = StopMatcher(StopStrings(strings, token_bytes or TokenBytes(Tokenizer(hf))))
    return next((count for count, token in enumerate(ids, 1) if matcher.add(token)), None)


def expected(hf, strings, ids):
    before = hf.encode("Q")
    for count in range(1, len(ids) + 1):
        for string in strings:
            plain = not any(special in string for special in SPECIAL)
            text = hf.decode(before + ids[:count], skip_special_tokens=plain, clean_up_tokenization_spaces=False)
            if string in text.removeprefix("Q"):
                return count
    return None


def test_a_row_ends_with_the_token_that_completes_a_string(hf):
    random, token_bytes, found = np.random.default_rng(0), TokenBytes(Tokenizer(hf)), []
    for _ in range(400):
        words = [str(word) for word in random.choice(WORDS + SPECIAL, 10)]
        ids, text = hf.encode("".join(words)), "".join(word for word in words if word not in SPECIAL)
        start, length = random.integers(len(text)), random.integers(1, 6)
        cut, whole, other = text[start : start + length], "".join(words[4:7]), str(random.choice(WORDS))
        for strings in ([cut], [whole], [other], [" " + other], [whole, cut, other]):
            found.append(stopped_after(hf, strings, ids, token_bytes))
            assert found[-1] == expected(hf, strings, ids), (words, strings)
    assert 100 < found.count(None) < 1000


def test_a_special_token_matches_only_where_the_string_holds_all_of_it(hf):
    ids = hf.encode("the<|end|>Q<|call|>:")
    assert stopped_after(hf, ["end"], ids) is None
    assert stopped_after(hf, ["<|end|>"], ids) == len(ids) - 3
    assert stopped_after(hf, ["Q<|call|>"], ids) == len(ids) - 1
    assert stopped_after(hf, ["Q:"], ids) == len(ids), "`text` has it, since that leaves special tokens out"


def test_an_id_that_the_tokenizer_lacks_adds_no_text(hf):
    """A model's embedding is often padded beyond its vocabulary."""
    q, colon = hf.convert_tokens_to_ids(["Q", ":"])
    assert stopped_after(hf, ["Q:"], [q, *[len(hf) + 5] * 50, colon]) == 52


def test_the_work_for_a_token_does_not_grow_with_the_row(hf):
    tokenizer, decoded = Tokenizer(hf), []
    decode, ids = tokenizer.decode, hf.encode("the 答案<|call|> 🙂")
    tokenizer.decode = lambda ids, *args, **kwargs: decoded.extend(ids) or decode(ids, *args, **kwargs)
    matcher, work = StopMatcher(StopStrings(["</answer>", "<|end|>"], TokenBytes(tokenizer))), []
    for repeats in (10, 1000):
        assert not any(map(matcher.add, ids * repeats))
        work.append((len(decoded), sum(len(each) for each in vars(matcher).values() if isinstance(each, bytes))))
    assert work[0] == work[1]
