"""Scores HumanEval's reference solutions, and an empty one, with the `code` reward. It exits with 1 on a wrong score.

    python -m scripts.score_humaneval HumanEval.jsonl.gz

The file is in OpenAI's `human-eval` package (Chen et al. 2021, MIT).
"""

import argparse
import gzip
import json
import sys

from chatflow.rewards.code import CodeReward

# Each kind of completion, and the score that it must get.
COMPLETIONS = {
    "The reference, as a body": (lambda task: task["canonical_solution"], 1),
    "The reference, as a whole function": (
        lambda task: f"```python\n{task['prompt']}{task['canonical_solution']}```",
        1,
    ),
    "`pass` as the body": (lambda task: "    pass\n", 0),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    with gzip.open(parser.parse_args().file) as lines:
        tasks = [json.loads(line) for line in lines]
    reward, failed = CodeReward({}, "code"), False
    for name, (write, expected) in COMPLETIONS.items():
        wrong = [task["task_id"] for task in tasks if reward(write(task), **task)["score"] != expected]
        print(f"{name}: {len(tasks) - len(wrong)} of {len(tasks)} score {expected}", *wrong)
        failed |= bool(wrong)
    sys.exit(failed)


if __name__ == "__main__":
    main()
