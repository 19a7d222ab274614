"""Shows the held-out figures of a row of metrics: as lines during a run, and as a table after `chatflow eval`."""

import re

from chatflow.cli.display import table_lines
from chatflow.flow.graph import EVAL
from chatflow.tracking.estimates import STDERR
from chatflow.tracking.metrics import Metrics


def held_out_lines(row: Metrics) -> list[str]:
    """A line for all sets together, and one for each that has a name."""
    lines = []
    for name, figures in _sets(row).items():
        parts = [f"{label} {value}" for label, value in _shown(figures).items() if value]
        if "scored" in figures:
            parts.append(f"{_scored(figures)} scored" if figures["scored"] else "no sample scored")
        elif has_only_failures(figures):
            parts = ["no sample scored"]
        if parts:
            lines.append(f"held out, step {row['step']}{name and f', {name}'}:  {'  '.join(parts)}")
    return lines


def held_out_table(row: Metrics) -> str:
    """A row for each set that has a name, and last, one for all sets together."""
    sets = _sets(row)
    if len(sets) == 2:  # the pooled figures would repeat those of the only set
        del sets[""]
    rows = [
        {"set": name or "(all)", "prompts": f"{figures['prompts']:,}"}
        | ({"scored": _scored(figures)} if "scored" in figures else {})
        | _shown(figures)
        for name, figures in sorted(sets.items(), key=lambda item: not item[0])
    ]
    labels = list(dict.fromkeys(label for each in rows for label in each))
    lines = table_lines([labels, *([each.get(label) or "-" for label in labels] for each in rows)])
    note = ["", "± is one standard error, over prompts."] if any("±" in line for line in lines) else []
    return "\n".join([*lines, *note])


def _sets(row: Metrics) -> dict[str, Metrics]:
    """Each set's figures without their prefix. The pooled ones come first, under an empty name."""
    if f"{EVAL}prompts" not in row:
        return {}
    # An op may log `prompts` too, but only a set has figures of the models below it.
    nested = {key.split("/")[1] for key in row if key.startswith(EVAL) and key.count("/") > 2}
    names = [found[1] for key in row if (found := re.fullmatch(f"{EVAL}([^/]+)/prompts", key)) and found[1] in nested]
    sets: dict[str, Metrics] = {name: {} for name in ["", *names]}
    for key in (key.removeprefix(EVAL) for key in row if key.startswith(EVAL)):
        name, _, rest = key.partition("/")
        if name in names:
            sets[name][rest] = row[EVAL + key]
        else:
            sets[""][key] = row[EVAL + key]
    return sets


def _shown(figures: Metrics) -> dict[str, str]:
    """The main figures by their labels. One without a value is empty."""
    keys = {key: key for key in figures if re.fullmatch(r"reward|pass@\d+", key)}
    if "kl" in figures:
        keys["KL"] = "kl"
    if "reward" not in figures:
        for name in ("loss", "accuracy"):
            if first := next((key for key in figures if key.endswith(f"/{name}")), None):
                keys[name] = first
    return {label: _with_error(figures[key], figures.get(key + STDERR)) for label, key in keys.items()}


def _with_error(value: float | None, error: float | None) -> str:
    return "" if value is None else f"{value:.3f}" + ("" if error is None else f" ± {error:.3f}")


def _scored(figures: Metrics) -> str:
    return f"{figures['scored']:,} of {figures['samples']:,}"


def has_only_failures(figures: Metrics) -> bool:
    """Whether figures without a reward lack it because scoring failed. A flow may also just return no reward."""
    has_env_reward = any(key.endswith("/env_reward") and value is not None for key, value in figures.items())
    return not has_env_reward and any(
        key.endswith(("/unscored", "/episodes_error")) and figures[key] for key in figures
    )
