"""A benchmark's summary as a table and as a plot."""

from collections.abc import Callable
from itertools import groupby
from pathlib import Path

from rich import box
from rich.table import Table

from hf_hybrid_spec.bench.methods import PLAIN
from hf_hybrid_spec.bench.summary import Row

_COLUMNS: dict[str, Callable[[Row], object]] = {
    "decode": lambda row: row.decode and f"{row.decode:.2f}x",
    "spread": lambda row: row.spread and "{:.1f}-{:.1f}".format(*row.spread),
    "tok/s": lambda row: row.tokens_per_second and f"{row.tokens_per_second:.1f}",
    "tok/pass": lambda row: f"{row.tokens_per_pass:.2f}",
    "drafted": lambda row: row.drafted,
}
_TIMED_COLUMNS: dict[str, Callable[[Row], object]] = {
    "whole": lambda row: row.whole and f"{row.whole:.2f}x",
    "first s": lambda row: row.first_seconds and f"{row.first_seconds:.2f}",
    "GB": lambda row: row.peak_bytes and f"{row.peak_bytes / 1e9:.2f}",
    "equal": lambda row: row.compared and f"{row.equal}/{row.compared}",
    "runner": lambda row: ", ".join(row.runners),
}


def table(rows: list[Row], title: str, timed: bool) -> Table:
    columns = _COLUMNS | _TIMED_COLUMNS if timed else _COLUMNS
    result = Table(title=title, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    result.add_column("method", no_wrap=True)
    for name in columns:
        result.add_column(name, justify="right", no_wrap=True)
    for workload, group in groupby(rows, key=lambda row: row.workload):
        result.add_row(workload, style="bold")
        for row in group:
            result.add_row(f" {row.method}", *(str(cell(row) or "-") for cell in columns.values()))
        result.add_section()
    return result


def notes(rows: list[Row]) -> list[str]:
    """What a reader must know to trust the table."""
    lines = []
    for row in rows:
        if row.workload != rows[-1].workload:
            continue
        if row.method == PLAIN and row.looping:
            lines.append(
                f"{row.looping} of {row.outputs} outputs end by repeating themselves, which makes "
                "drafts look better than they are."
            )
        if differing := row.compared - row.equal:
            tie = "" if row.widest_tie is None else f", at logits within {row.widest_tie:.3f}"
            lines.append(
                f"{row.method}: {differing} of {row.compared} outputs differ from plain decoding "
                f"({differing} first differences in {row.tokens_compared} tokens{tie})."
            )
    return lines


def plot(rows: list[Row], title: str, path: Path) -> None:
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    workloads = list(dict.fromkeys(row.workload for row in rows))
    methods = [name for name in dict.fromkeys(row.method for row in rows) if name != PLAIN]
    figure = Figure(figsize=(max(7, 3 + 1.1 * len(workloads)), 4.2), layout="constrained")
    axes = figure.subplots()
    width = 0.84 / max(len(methods), 1)
    for index, method in enumerate(methods):
        bars = [row for row in rows if row.method == method]
        places = [workloads.index(row.workload) - 0.42 + (index + 0.5) * width for row in bars]
        colour = "black" if method == "default" else colormaps["tab20"](index % 20)
        axes.bar(places, [row.decode or 0 for row in bars], width, label=method, color=colour)
    axes.axhline(1, color="grey", linewidth=1, linestyle="--", label=PLAIN)
    axes.set_xticks(range(len(workloads)), workloads)
    axes.set(title=title, ylabel="decode speed over plain generate()")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)
