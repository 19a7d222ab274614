#!/usr/bin/env bash
# Installs chatflow and runs the tests. Arguments go to pytest; `-n 0` runs them in one process.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/install.sh test
# OpenEnv needs mcp 1 and vLLM needs mcp 2. So that all extras install together, it is in none of them.
.venv/bin/python -m pip install --quiet -c constraints.txt openenv
# The tests start hundreds of processes, and with PYTHONDONTWRITEBYTECODE each would compile what it imports.
.venv/bin/python -m compileall -q -x tests/released chatflow scripts tests
# Three processes keep two cores busy, since many tests wait for a server, a timeout or the disk.
PATH="$PWD/.venv/bin:$PATH" exec .venv/bin/python -m pytest -n 3 --dist loadgroup --no-loadscope-reorder "$@"
