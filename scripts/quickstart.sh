#!/usr/bin/env bash
# Installs chatflow and runs the ppo-sentiment recipe. Arguments go to `chatflow run`.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/install.sh
# The run's last line suggests a chatflow command, which is not on the PATH before this.
printf 'To use the chatflow command later, run: source %q\n' "$PWD/.venv/bin/activate" >&2
exec .venv/bin/chatflow run configs/ppo-sentiment.yaml "$@"
