"""The reward for counting. The answer's first number counts, in digits or as a word, so its wording earns nothing."""

import re

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
NUMBER = re.compile(rf"\d+|\b(?:{'|'.join(WORDS)})\b")


def right_count(completions, count):
    found = (NUMBER.search(completion[-1]["content"].lower()) for completion in completions)
    return [float(bool(first) and first[0] in (str(n), WORDS[n])) for first, n in zip(found, count, strict=True)]
