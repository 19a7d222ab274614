#!/usr/bin/env bash
# Builds an environment with the oldest versions that chatflow supports, and without Ray, vLLM or datasets.
#
#   PYTHON=python3.12 scripts/install_oldest.sh FOLDER
#   PYTHONPATH=$PWD FOLDER/bin/python -m pytest
#
# Tests that need what it lacks are skipped. On Linux, PyPI's torch is a CUDA build of several GB, which needs no GPU.
set -euo pipefail
[ $# -eq 1 ] || { echo "usage: $0 FOLDER" >&2; exit 2; }

"${PYTHON:-python3}" -m venv "$1"

# The core's requirements, less Ray. Those that GPU images ship are held at their floors.
"$1/bin/python" - "$(dirname "$0")/../pyproject.toml" >"$1/requirements.txt" <<'PYTHON'
import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path(sys.argv[1]).read_text())["project"]
extras = project["optional-dependencies"]
for line in project["dependencies"] + extras["lora"] + extras["test"]:
    if not re.match(r"(ray|chatflow)\b", line):
        print(re.sub(r"^(accelerate|torch|transformers)>=([\d.]+).*", r"\1==\2.*", line))
print("torchvision==0.26.*")  # that of torch 2.11. Without it, transformers 5.17 loads no image processor of SmolVLM
PYTHON
"$1/bin/python" -m pip --quiet --disable-pip-version-check install -r "$1/requirements.txt"
