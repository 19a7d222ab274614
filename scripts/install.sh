#!/usr/bin/env bash
# Creates .venv and installs chatflow in it, at the tested versions: install.sh [EXTRA,EXTRA]
set -euo pipefail
cd "$(dirname "$0")/.."

[ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
wanted="${1:-} $(cat pyproject.toml constraints.txt | cksum)"
if ! grep -qxF "$wanted" .venv/installed 2>/dev/null; then
  echo "Installing into .venv, which takes a few minutes." >&2
  case ",${1:-}," in
    *,vllm,*) grep -vE '^(mcp|numpy)==' constraints.txt ;; # vLLM needs a newer mcp and an older NumPy
    *) cat constraints.txt ;;
  esac >.venv/constraints.txt
  .venv/bin/python -m pip install --quiet -c .venv/constraints.txt torch # first, as DeepSpeed's build looks for it
  .venv/bin/python -m pip install --quiet -c .venv/constraints.txt -e ".${1:+[$1]}"
  echo "$wanted" >>.venv/installed
fi
