"""Makes the table of families in docs/performance.md. A wrong cell or a crash gives status 1, and writes nothing.

python -m scripts.family_table --write                      # every family in every layout
python -m scripts.family_table olmo2 mixtral --layouts tp   # some cells, only printed
"""

import argparse
import re
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from chatflow.models.quiet import quietly
from scripts.harness.families import FAMILIES, VARIANTS, save_family
from scripts.harness.family_cells import LAYOUTS, Cell, plain_step, run_layout

PAGE = Path(__file__).parent.parent / "docs/performance.md"
TABLE = re.compile(r"(?<=<!-- scripts.family_table writes from here -->\n).*(?=<!-- to here -->)", re.S)
MUST_RUN = {
    "tuned path": set(FAMILIES),
    "tp": set(FAMILIES),
    "cp": {"llama"},
    "ep": {"qwen3_moe"},
}
"""The cells in which a refusal is a fault."""


def run_cells(names, layouts, folder, device="cpu"):
    """For each layout, each family's cell."""
    with quietly():
        paths = {name: save_family(Path(folder, "sources", name), name) for name in names}
    references = {name: plain_step(path) for name, path in paths.items()}
    columns = {}
    for layout in layouts:
        columns[layout] = column = run_layout(layout, paths, references, folder, device)
        for name, cell in column.items():
            if cell.refusal and name in MUST_RUN.get(layout, ()):
                column[name] = cell = Cell(fault=f"it is refused: {cell.refusal}")
            if cell.fault:
                print(f"{name}, {layout}: {cell.fault}", file=sys.stderr, flush=True)
    return columns


def reason(refusal):
    """The cause that a refusal gives, without the config's key and the advice."""
    return refusal.split(": ", 1)[-1].split("because ", 1)[-1].split("; ")[0].replace("MODEL", "it")


def render(columns):
    """A Markdown table, and below it the numbered reasons of its refusals."""
    reasons = []

    def text(cell):
        if cell.refusal is None:
            return "WRONG" if cell.fault else f"{cell.error:.0e}".replace("e-0", "e-")
        if (why := reason(cell.refusal)) not in reasons:
            reasons.append(why)
        return f"refused ({reasons.index(why) + 1})"

    lines = [f"| Family | {' | '.join(name if LAYOUTS[name] else name.capitalize() for name in columns)} |"]
    lines.append("|---" * (1 + len(columns)) + "|")
    for name in next(iter(columns.values())):
        cells = [text(column[name]) for column in columns.values()]
        lines.append(f"| {(FAMILIES | VARIANTS)[name].title} | {' | '.join(cells)} |")
    notes = [f"{number}. {why[0].upper()}{why[1:]}." for number, why in enumerate(reasons, 1)]
    return "\n".join(["", *lines, "", *notes, "", ""])


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=f"of: {', '.join(FAMILIES | VARIANTS)}")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS)
    parser.add_argument("--write", action="store_true", help=f"replace the table in docs/{PAGE.name}")
    args = parser.parse_args(argv)
    if unknown := set(args.families) - {*FAMILIES, *VARIANTS}:
        parser.error(f"there is no family {min(unknown)}; --help lists them")
    if args.write and (args.families or args.layouts):
        parser.error("--write needs every cell; name no family and no layout")
    with TemporaryDirectory() as folder:
        columns = run_cells(args.families or list(FAMILIES), args.layouts or list(LAYOUTS), folder)
    print(table := render(columns))
    if any(cell.fault for column in columns.values() for cell in column.values()):
        return 1
    if args.write:
        PAGE.write_text(TABLE.sub(lambda _: table, PAGE.read_text()))
    return 0


if __name__ == "__main__":
    sys.exit(main())
