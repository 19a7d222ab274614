"""Sampled rows, as reward functions are given them."""

import pytest


def sampled(index, text, **columns):
    ids = {"prompt_ids": [index], "completion_ids": [5] * len(text)}
    raw = {"raw_prompt": f"<s>q{index}", "raw_text": f"{text}</s>"}
    return {"prompt": f"q{index}", "prompt_index": index, "text": text, **ids, **raw, **columns}


ROWS = [sampled(4, "a", answer="a"), sampled(4, "bb", answer="a"), sampled(9, "ccc", answer="ccc")]


def same(values):
    return pytest.approx(values, nan_ok=True)
