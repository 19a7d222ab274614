"""Runs every pair of features on a tiny model, and prints whether it works or why it is refused.

    python -m scripts.feature_pairs [FEATURE ...] [--without FEATURE ...]

With one feature it runs that feature's pairs, and with several the pairs among them. Pairs with vLLM need
CHATFLOW_VLLM_PYTHON, or vLLM in this environment. It exits with 1 if a pair fails. The runs' own messages go to
standard error.
"""

import argparse
import sys
import tempfile
import traceback
from contextlib import redirect_stdout

from scripts.harness.feature_pairs import FEATURES, PAIRS, run_pair


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("features", nargs="*", default=FEATURES, help=f"any of {', '.join(FEATURES)}")
    parser.add_argument("--without", nargs="+", default=[], choices=FEATURES, metavar="FEATURE")
    options = parser.parse_args()
    named = set(options.features)
    if unknown := named - set(FEATURES):
        parser.error(f"no such feature: {', '.join(sorted(unknown))}")
    failures = 0
    for pair in PAIRS:
        if len(named & set(pair)) < min(2, len(named)) or set(options.without) & set(pair):
            continue
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
            try:
                outcome = f"refused: {reason}" if (reason := run_pair(pair, folder)) else "works"
            except Exception:
                failures, outcome = failures + 1, f"FAILED\n{traceback.format_exc()}"
        print(f"{' + '.join(pair)}: {outcome}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
