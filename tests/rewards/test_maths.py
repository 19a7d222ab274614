import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from chatflow.config.schema import ModelConfig
from chatflow.rewards.functions import RewardFunctions
from chatflow.rewards.maths import math

pytest.importorskip("math_verify")


def scored(completions, answers, **settings):
    functions = RewardFunctions(
        ModelConfig(role="reward", functions=[{"function": "math", **settings}]), "models.reward"
    )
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


# A reference, completions that are right, and completions that are wrong.
VERDICTS = {
    "words": [
        ("Monday", [r"\boxed{\text{Monday}}", "The answer is monday.", "So the day is **Monday**.", "#### Monday",
                    "The answer is Monday.\n\n#### Check"],
         [r"\boxed{\text{Sunday}}", r"\boxed{dynamo}", "It is not Monday.", "The answer is Monday or Tuesday."]),
        ("no", [r"\boxed{No}", "No, 9 is not prime.", "The answer is no, because 3 divides it."],
         [r"\boxed{on}", "I do not know", "Yes. No.", "Yes or no", "No, or maybe yes."]),
        (True, [r"\boxed{\text{true}}"], [r"\boxed{\text{false}}"]),
        (r"\text{no solution}", [r"\boxed{\text{No solution}}", "<answer>no solution</answer>"], [r"\boxed{0}"]),
        ("Alice and Bob", [r"\boxed{\text{Bob, Alice}}"], [r"\boxed{\text{Bob}}", r"\boxed{\text{Alice or Bob}}"]),
        ("5", [r"\boxed{\text{five}}"], [r"\boxed{\text{six}}"]),
    ],
    "variables": [
        ("3xyz", [r"\boxed{3xyz}", r"\boxed{3zyx}", "The answer is $3xyz$."], [r"\boxed{3}"]),
        ("abc", [r"\boxed{abc}", r"\boxed{c \cdot b \cdot a}"], [r"\boxed{ab}"]),
        ("2ab", [r"\boxed{2ba}"], [r"\boxed{2}"]),
        ("x^2 + c", [r"\boxed{c + x^2}", "So we get $x^2+c$."], [r"\boxed{x^2 + d}"]),
        ("n + 2m", [r"\boxed{2m + n}"], [r"\boxed{n + 2}"]),
        ("e", [r"\boxed{e}", r"\boxed{\mathrm{e}}", r"\boxed{e^1}"], [r"\boxed{2}"]),
        ("120", ["The answer is $5!$.", r"So we get \[ 5! \]"], ["The answer is 5!"]),
        ("2e - 1", [r"\boxed{2e-1}"], [r"\boxed{0.2}"]),
        ("y = 2x + 3", [r"\boxed{y = 3 + 2x}"], [r"\boxed{y = 2x}"]),
    ],
    "units": [
        (r"2\sqrt{3} meters", [r"\boxed{\sqrt{12}}", r"\boxed{2\sqrt3 \text{ m}}"], [r"\boxed{2}", r"\boxed{3}"]),
        ("5 cm", [r"\boxed{5}", r"\boxed{5\,\mathrm{cm}}", "It is 5cm long."], [r"\boxed{5 \text{ km}}"]),
        ("12", [r"\boxed{12 \text{ cm}^2}", "#### 12 m/s", "The area is 12 m^2.", r"\boxed{12^\circ}", "It is 12°C"],
         [r"\boxed{12 \text{ million}}", r"\boxed{12x}"]),
        (r"\frac{1}{2} cup", [r"\boxed{0.5}", "The answer is 1/2 of a cup"], [r"\boxed{2}"]),
        ("3 hours 20 minutes", [r"\boxed{3 \text{ h } 20 \text{ min}}", "It takes 3 hours and 20 minutes."],
         [r"\boxed{20}", r"\boxed{3}", r"\boxed{20 \text{ hours } 3 \text{ minutes}}"]),
        ("15", ["She has 40 kg - 25 kg = 15kg.", "That leaves 16 GB - 1 GB = 15 GB.", "So she needs at least 15 bags.",
                "It is $1,000,015-$1,000,000=$15"], ["It is less than 15."]),
        ("120", ["The answer is 120 minutes, or 2 hours."], []),
        ("2.5 million", [r"\boxed{2{,}500{,}000}"], [r"\boxed{2.5}"]),
        ("25%", [r"\boxed{25\%}", r"\boxed{0.25}", "It is 25 percent.", r"\boxed{25}"], [r"\boxed{2.5}"]),
        ("at least 5", [r"\boxed{\text{at least } 5}"], [r"\boxed{\text{at most } 5}"]),
    ],
    "currency": [
        (r"\$18", [r"\boxed{18}", r"\boxed{\$18.00}", "She pays $5 first and in all $18."], [r"\boxed{8}"]),
        ("$1,234.50", [r"\boxed{1234.5}", "#### €1,234.50"], [r"\boxed{1}", r"\boxed{234.5}"]),
        ("-$5", [r"\boxed{-5}", "The answer is negative 5"], [r"\boxed{5}"]),
    ],
    "lists": [
        ("8 and 27", [r"\boxed{27, 8}", r"\boxed{8} and \boxed{27}", "They are 8 and 27."],
         [r"\boxed{27}", r"\boxed{8}", r"\boxed{8, 27, 64}"]),
        ("x = 2 or x = -3", [r"\boxed{-3, 2}", r"\boxed{x=2 \text{ or } x=-3}"], [r"\boxed{-3}"]),
        ("100 and 200", [r"\boxed{100,200}"], [r"\boxed{100200}"]),
        ("1, 2, and 3", [r"\boxed{\{3, 2, 1\}}"], [r"\boxed{3}"]),
        ("(1, 2)", [r"\boxed{\left( 1,2 \right)}"], [r"\boxed{(2, 1)}", r"\boxed{[1, 2]}"]),
        ("5 apples and 3 pears", [r"\boxed{3 \text{ pears and } 5 \text{ apples}}", r"\boxed{5, 3}"],
         [r"\boxed{3}", r"\boxed{3 \text{ apples and } 5 \text{ pears}}"]),
        ("['7', 'seven days']", [r"\boxed{7}"], [r"\boxed{8}"]),
        (r"\begin{pmatrix} 1 \\ 0.5 \end{pmatrix}", [r"\boxed{\begin{pmatrix}1\\\frac12\end{pmatrix}}"], ["1"]),
    ],
    "choices": [
        ("C", ["The answer is C.", r"\boxed{\textbf{(C)}\ 12}", "Answer: (c)", "C", "#### C", "The answer is C) Paris",
               "A is too small. The correct option is **C**, because 3 < 4.", "<answer>C</answer>"],
         ["The answer is B.", "The answer is B or C.", "The answer is C or B.", r"\boxed{C, D}", "A B C D",
          "The answer is (C) or (D)", "C is wrong", "A\nB\nC", r"\boxed{(C) (D)}", "Answer: C, D"]),
        ("A", ["Answer: A", "A. Paris"], ["The answer is a prime, so B.", "A cat sat."]),
        ("(B) 12", [r"\boxed{B}", r"\boxed{12}", "The answer is B."], [r"\boxed{(C) 12}", r"\boxed{13}"]),
        ("12", [r"\boxed{\text{(B) } 12}"], [r"\boxed{B}"]),
        ("A, C", [r"\boxed{C, A}", "The answer is A and C."], [r"\boxed{A}", r"\boxed{C}"]),
    ],
    "floats": [
        (2e-05, [r"\boxed{0.00002}", r"\boxed{2 \times 10^{-5}}", "It is 2e-5.", r"\boxed{\frac{1}{50000}}"],
         [r"\boxed{0.0000204}", r"\boxed{2}"]),
        (1e-07, [r"\boxed{10^{-7}}"], [r"\boxed{0}", r"\boxed{0.0000002}", r"\boxed{10^{-8}}"]),
        ("6.626e-34", [r"\boxed{6.626 \cdot 10^{-34}}"], [r"\boxed{6.627 \times 10^{-34}}"]),
        ("4.5e33", [r"\boxed{4.5 \times 10^{33}}", "#### 45E32"], [r"\boxed{4.5}", r"\boxed{4.5 \times 10^{32}}"]),
        (1e22, [r"\boxed{10^{22}}"], [r"\boxed{10^{22} + 1}"]),
        (r"\frac{1}{2^{99}}", [r"\boxed{2^{-99}}"], [r"\boxed{\frac{1}{2^{100}}}"]),
        ("0", [r"\boxed{0.0}", r"\boxed{\sin(\pi)}"], [r"\boxed{0.0000001}"]),
        (0.1 + 0.2, [r"\boxed{0.3}"], [r"\boxed{0.31}"]),
        (r"\frac{1}{3}", [r"\boxed{0.333333}"], [r"\boxed{0.33}"]),
    ],
    "notations": [
        ("arctan(2)", [r"\boxed{\arctan 2}"], [r"\boxed{arcsin(2)}", r"\boxed{2}"]),
        (r"\lfloor n/2 \rfloor", [r"\boxed{floor(n/2)}"], [r"\boxed{ceil(n/2)}"]),
        ("max(a,b)", [r"\boxed{\max(b, a)}"], [r"\boxed{min(a,b)}"]),
        ("1011_2", [r"\boxed{1011_{2}}", r"\boxed{1011}"], [r"\boxed{1011_3}"]),
        ("2024-05-01", [r"\boxed{2024-5-1}"], [r"\boxed{2024-01-05}"]),
        (r"\frac{7}{6}", [r"\boxed{1.1\overline{6}}"], [r"\boxed{1.\overline{16}}"]),
        (r"\varnothing", [r"\boxed{\emptyset}", r"\boxed{∅}"], [r"\boxed{0}"]),
        ("3", [r"\boxed{\color{red}{3}}", "<|begin_of_box|>3<|end_of_box|>"], [r"\boxed{x != 3}"]),
        ("April 5", [r"\boxed{5 \text{ April}}"], [r"\boxed{\text{March } 5}"]),
        ("20% increase", [r"\boxed{20\%}"], [r"\boxed{20\% \text{ decrease}}"]),
    ],
    "json": [
        ("42", ['{"answer": 42}', '{"steps": "6 * 7", "answer": "42", "confidence": 0.9}',
                '```json\n{\n  "final_answer": "$\\\\frac{84}{2}$"\n}\n```', '{"answer": "\\\\boxed{42}"}'],
         ['{"answer": 41, "confidence": 42}', '{"answer": [41, 42]}', '{"answer": 41, "answer": 42}']),
        ("B", ['{"answer": "B"}'], ['{"answer": "C"}']),
    ],
    "marks": [
        ("42", ["<answer>42</answer>", "<answer>\n$42$\n</answer> in 3 steps", r"<answer>So \boxed{42}</answer>",
                "6 * 7 <answer>She has 42 apples.</answer>", "<answer>42", r"Put it in \boxed{}: \boxed{42}",
                "So \\boxed{42}.\n\n#### 2. Check", "#### 42\nI checked it in 2 ways.", "It is 42.\n\n### Step 3: done",
                "#### 42\n\n#### 2. Check\n6 * 7 is even", "#### Final Answer\n42\n\nThat took 3 steps.",
                "\\boxed{42}\n#### 2 ways to check", "The answer is 42, because 6 * 7 > 40.", "It is 42!",
                "\\boxed{42}\n#### (2) Check", "The final answer is 41. No, the answer is 42.",
                "Each answer is worth 2 points, so he has 42.", "<answer>Step 1 gives 6\nTotal: 42</answer>",
                "It is 42, not 41.", "The answer is 6 * 7 = 42.", r"\boxed{42}, so the final answer is \boxed{42}"],
         ["<answer>41</answer> 42", "#### 42. Check\nIt is 41", "#### 41\nNot 42", r"\boxed{41} for 42 apples"]),
    ],
    "reasoning": [
        ("42", [r"<think>Is it \boxed{41}?</think>It is 42.", "The answer is 41?</think>\n42",
                r"I get \boxed{41}. Wait, that is wrong: \boxed{42}.", r"\boxed{41}. No. The final answer is 42."],
         [r"<think>\boxed{42}</think>It is 41.", r"<think>Perhaps \boxed{42}", r"\boxed{42}. Wait, no: \boxed{41}"]),
    ],
}  # fmt: skip


@pytest.mark.parametrize("kind", VERDICTS)
def test_answers_of_each_kind(kind):
    mistakes = [
        (completion, reference, expected)
        for reference, right, wrong in VERDICTS[kind]
        for expected, completions in ((1, right), (0, wrong))
        for completion in completions
        if math(completion, reference) != expected
    ]
    assert mistakes == []


HEDGES = [
    r"\boxed{41} \boxed{42}", r"\boxed{41} or \boxed{42}", r"$\boxed{41}$, or perhaps it is $\boxed{42}$",
    "\\boxed{41}\n\n\\boxed{42}", r"\boxed{41, 42}", r"\boxed{41 42}", r"\boxed{41 \quad 42}", r"\boxed{41; 42}",
    r"\boxed{41 \text{ or 42}}", r"\boxed{41 \text{ (42)}}", r"\boxed{41 \\ 42}", r"\boxed{41} or 42",
    r"\boxed{41.5 \pm 0.5}", r"\boxed{x=41, x=42}", r"\boxed{41 \text{ or more}}", r"\boxed{\text{not } 41}",
    r"\boxed{\boxed{41} \boxed{42}}", "<answer>41</answer><answer>42</answer>", "<answer>41 or 42</answer>",
    "<answer>41\n42</answer>", "#### 41\n#### 42", "#### 41 #### 42", "#### 41 or 42", "#### 41, 42",
    "The answer is 41 or 42.", "The answer is 41 (or 42).", "The answer is 41. Or maybe 42.",
    "The answer is 41. The answer is 42.", "It is either 41 apples or 42 apples.", "40 41 42", "40\n41\n42",
    "It could be 40, 41, 42", "It is 41. Or 42.",
]  # fmt: skip


def test_offering_several_answers_scores_for_none_of_them():
    references = ["41", "42", "83", ["41", "42"]]
    assert [(hedge, each) for hedge in HEDGES for each in references if math(hedge, each) != 0] == []


@pytest.mark.parametrize(
    "reference", ["", None, float("nan"), "???", r"\frac{1}{", "N/A", "It follows from the lemma by induction.", {}, []]
)
def test_an_unreadable_reference_is_unscored_and_its_row_is_named(reference, caplog):
    assert scored(["#### 1", "#### 1"], ["1", reference]) == pytest.approx([1, float("nan")], nan_ok=True)
    [warning] = caplog.messages
    assert warning.startswith(
        f"models.reward.functions.0: math, at prompt_index 1, cannot read the reference {reference!r}"
    )


def test_a_reference_that_is_only_guessed_or_compared_as_text_is_named(caplog):
    assert scored([r"\boxed{7}", r"\boxed{1 \foo^}"], ["3 + 4 = 7, so she has 7.", r"1 \foo^"]) == [1, 1]
    assert "takes its last number" in caplog.messages[0] and "only the same text" in caplog.messages[1]


def test_many_unreadable_references_give_few_warnings(caplog):
    scored(["1"] * 50, [""] * 50)
    assert len(caplog.messages) == 5 and caplog.messages[-1].endswith("Further such rows are not reported.")


USERS_FUNCTION = """def f(solution_str, ground_truth):
    try:
        from math_verify import parse, verify
        return verify(parse(ground_truth), parse(solution_str), timeout_seconds=1)
    except Exception:
        return 0
"""


@pytest.mark.parametrize(("prefix", "settings"), [("", {"timeout": 60}), ("", {"concurrency": 3}), ("async ", {})])
def test_a_function_off_the_main_thread_can_call_math_verify_under_its_time_limit(tmp_path, prefix, settings):
    (tmp_path / "rewards.py").write_text(prefix + USERS_FUNCTION)
    entries = [{"function": f"{tmp_path}/rewards.py:f", **settings}]
    functions = RewardFunctions(ModelConfig(role="reward", functions=entries), "models.reward")
    texts = [r"\boxed{\frac12}", r"\boxed{9^{9^{9^9}}}", r"\boxed{2}", "It is 0.5"]
    rows = [{"prompt": "q", "prompt_index": 0, "text": text, "answer": "1/2"} for text in texts]
    assert functions.score(rows).total == [1, 0, 0, 1]


def test_math_takes_a_timeout_and_concurrency():
    assert scored([r"\boxed{\frac12}", r"\boxed{\frac13}"], ["0.5"] * 2, timeout=60, concurrency=2) == [1, 0]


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
    for form in (
        r"So $\boxed{{\${:,}}}$.",
        "The answer is {} dollars.",
        "<answer>{}</answer>",
        "#### {:.2f}\nIn 3 steps.",
    ):
        for change, expected in ((0, 1), (1, 0)):
            worked = [solution.rpartition("####")[0] for solution in solutions]
            completions = [text + form.format(value + change) for text, value in zip(worked, values, strict=True)]
            assert scored(completions, solutions) == [expected] * count
