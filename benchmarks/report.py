"""Results as Markdown tables. With RECORD=1, each also replaces its copy in the docs."""

import os
import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
PAGE, README = ROOT / "docs" / "benchmarks.md", ROOT / "README.md"
_FIGURES = 3


class Target(NamedTuple):
    name: str
    value: float
    peer: float
    target_ratio: float | None  # for the ratio
    unit: str = "s"


def format_quantity(value: float, unit: str = "s") -> str:
    return f"{float(f'{value:.{_FIGURES}g}'):,g} {unit}"


def format_target(target_ratio: object, *, is_met: bool) -> str:
    return f"{target_ratio}, {'met' if is_met else '**missed**'}"


def format_duration_and_target(seconds: float, limit_s: float | None) -> list[str]:
    """A result and its target, for what has no peer."""
    return [
        format_quantity(seconds),
        format_target(format_quantity(limit_s), is_met=seconds <= limit_s) if limit_s else "",
    ]


def print_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    first, *body = (f"| {' | '.join(cells)} |\n" for cells in (header, *rows))
    table = "".join([first, "|---" * len(header) + "|\n", *body])
    print(f"{title}\n\n{table}", flush=True)
    if os.environ.get("RECORD"):
        PAGE.write_text(replace_table(PAGE.read_text(), title, table))
        README.write_text(replace_rows(README.read_text(), body))


def print_targets(title: str, targets: list[Target]) -> None:
    rows = [
        [
            name,
            format_quantity(value, unit),
            format_quantity(peer, unit),
            f"{value / peer:.{_FIGURES}g}",
            format_target(target_ratio, is_met=value <= target_ratio * peer) if target_ratio else "",
        ]
        for name, value, peer, target_ratio, unit in targets
    ]
    print_table(title, ["Measure", "everstep", "Baseline", "Ratio", "Target"], rows)


def replace_table(page: str, title: str, table: str) -> str:
    """Replace the table that follows the comment with `title`."""
    page, count = re.subn(rf"(<!-- {re.escape(title)} -->\n)(\|.*\n)*", lambda old: old[1] + table, page)
    if count != 1:
        raise LookupError(f"{PAGE} has {count} markers for the table {title!r}")
    return page


def replace_rows(page: str, rows: list[str]) -> str:
    """Replace each row of `page` whose first cell equals that of one of `rows`."""
    new_rows = {row.partition(" | ")[0]: row for row in rows}
    return "".join(new_rows.get(line.partition(" | ")[0], line) for line in page.splitlines(keepends=True))
