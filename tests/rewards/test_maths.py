import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from chatflow.config.schema import ModelConfig
from chatflow.rewards.functions import RewardFunctions
from chatflow.rewards.maths import math

pytest.importorskip("math_verify")


def scored(completions, answers):
    functions = RewardFunctions(ModelConfig(role="reward", functions=["math"]), "models.reward")
    pairs = enumerate(zip(completions, answers, strict=True))
    return functions.score([{"prompt": "q", "prompt_index": i, "text": c, "answer": a} for i, (c, a) in pairs]).total


@pytest.mark.parametrize(
    ("completion", "reference", "expected"),
    [
        ("Each costs $3, so 4 cost $12.\n#### 12", "4 * 3 = <<4*3=12>>12\n#### 12", 1),
        ("Each costs $3, so 4 cost $12.\n#### 3", "4 * 3 = <<4*3=12>>12\n#### 12", 0),
        ("The answer is 1200.", "#### 1,200", 1),
        ("#### 1,200", 1200, 1),
        ("#### 5", "#### -5", 0),
        ("#### 18 dollars", "18", 1),
        ("#### 1. Add them\nSo the answer is 9", "9", 1),
        (r"So \boxed{0.5}", r"\frac{1}{2}", 1),
        (r"So \boxed{2}", r"2\sqrt{3}", 0),
        (r"So \boxed{\sqrt{12}}", r"2\sqrt{3}", 1),
        ("The answer is 3", r"First take 2, which gives \boxed{3}.", 1),
        ("The answer is 3", ["2", "3"], 1),
        ("I do not know", "3", 0),
        ("3", "", None),
        ("3", None, None),
    ],
)
def test_final_answers_are_compared_as_mathematics(completion, reference, expected):
    assert math(completion, reference) == expected


def test_it_works_by_name_and_off_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(scored, ["It is 7", "It is 8"], ["7", "7"]).result() == [1, 0]


@pytest.mark.skipif("CHATFLOW_GSM8K" not in os.environ, reason="set CHATFLOW_GSM8K to GSM8K's train.jsonl")
def test_each_gsm8k_solution_matches_its_own_answer_and_no_other():
    lines = Path(os.environ["CHATFLOW_GSM8K"]).read_text().splitlines()
    solutions = [json.loads(line)["answer"] for line in lines]
    values = [int(solution.rpartition("####")[2].replace(",", "")) for solution in solutions]
    count = len(solutions)
    others = [
        next(solutions[j % count] for j in range(i + 1, i + count) if values[j % count] != values[i])
        for i in range(count)
    ]
    own, other = scored(solutions, solutions), scored(solutions, others)
    print(f"{count} solutions: {own.count(1)} accepted, {other.count(0)} rejected against another answer")
    assert own == [1] * count
    assert other == [0] * count
