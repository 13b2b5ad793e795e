"""Makes the README's two pictures: a chart of its headline table, and one answer of the demo.

python benchmarks/pictures.py
"""

import io
import re
from pathlib import Path
from unittest import mock

import matplotlib
from matplotlib.figure import Figure
from rich.console import CONSOLE_SVG_FORMAT, Console

from hf_hybrid_spec.cli import demo
from hf_hybrid_spec.cli.main import main

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "docs" / "pictures"
COLOURS = "#1a7f37", "#9a9a9a", "#6699cc", "#e0b060"


def chart() -> None:
    """The table is the README's first, so the two cannot disagree."""
    table = re.findall(r"(?:^\|.*\n)+", (ROOT / "README.md").read_text(), re.MULTILINE)[0]
    (title, *workloads), _, *rows = (
        [cell.strip() for cell in re.sub(r"[*`]", "", line).strip("|").split("|")]
        for line in table.splitlines()
    )
    figure, width = Figure(figsize=(9, 3.8), layout="constrained"), 0.8 / len(rows)
    axes = figure.subplots()
    for index, ((name, *cells), colour) in enumerate(zip(rows, COLOURS, strict=False)):
        places = [place - 0.4 + (index + 0.5) * width for place in range(len(cells))]
        axes.bar(places, list(map(float, cells)), width, label=name, color=colour)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set_xticks(range(len(workloads)), workloads)
    axes.set(ylabel=title)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}):
        figure.savefig(FOLDER / "headline.svg", metadata={"Date": None, "Creator": None})


def screenshot() -> None:
    console = Console(record=True, width=100, file=io.StringIO(), highlight=False, markup=False)
    prompts = demo.read_prompts([demo.BUILTIN_PROMPTS])
    chosen = [prompt for prompt in prompts if prompt.id == "extract"]
    with (
        mock.patch.object(demo, "Console", return_value=console),
        mock.patch.object(demo, "read_prompts", return_value=chosen),
    ):
        assert main(["demo"]) == 0
    template = re.sub(r"@font-face \{\{.*?\}\}", "", CONSOLE_SVG_FORMAT, flags=re.DOTALL)
    console.save_svg(str(FOLDER / "demo.svg"), title="hf-hybrid-spec demo", code_format=template)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    chart()
    screenshot()
