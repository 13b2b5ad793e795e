"""The model card that is saved with a predictor."""

from typing import Any

from hf_hybrid_spec.storage.hub import LIBRARY

PREDICTOR_USAGE = "HybridCandidateGenerator(predictor={name})"
GENERATOR_USAGE = "HybridCandidateGenerator.from_pretrained({name})"
FIGURES = {  # a key in a row of figures: its heading, and how it is written
    "precision": ("precision", "{:.1%}"),
    "recall": ("recall", "{:.1%}"),
    "ranking": ("average precision", "{:.3f}"),
    "calibration_error": ("calibration error", "{:.3f}"),
    "speed": ("simulated speed", "{:.2f}x"),
}
_CARD = """\
---
library_name: {library}
tags:
- speculative-decoding
---

# Payoff predictor for {targets}

It tells {library} which drafted tokens are worth verifying. It changes the speed of
`generate()`, never its output, and runs with any model.

## Usage

```python
from hf_hybrid_spec import HybridCandidateGenerator

generator = {usage}
model.generate(**inputs, candidate_generator=generator)
```

## Data

{data}

## Figures

{figures}

## Features

None depends on a vocabulary, and the weights hold no text.

- Accepted length of a suffix chain: {chain}.
- Chance that one node is accepted: {node}.
"""


def card(about: dict[str, Any], features: dict[str, list[str]], usage: str) -> str:
    data = "Not recorded."
    if "tokens" in about:
        counts = ", ".join(f"{name} {count}" for name, count in about["workloads"].items())
        start = "Tuned from the default predictor" if about["tuned"] else "Trained from scratch"
        data = f"{start} on {about['tokens']:,} output tokens. Traces by workload: {counts}."
    figures = "No prompts were held apart."
    if "evaluation" in about:
        figures = _figures(about["evaluation"])
    return _CARD.format(
        library=LIBRARY,
        targets=", ".join(about.get("targets", ["any model"])),
        usage=usage,
        data=data,
        figures=figures,
        **{
            network: ", ".join(f"`{name}`" for name in names) for network, names in features.items()
        },
    )


def figure_cells(row: dict[str, float | None]) -> list[str]:
    return [
        "-" if row[key] is None else form.format(row[key]) for key, (_, form) in FIGURES.items()
    ]


def _figures(evaluation: dict[str, Any]) -> str:
    rows = [
        ["", *(heading for heading, _ in FIGURES.values())],
        ["---", *["---:"] * len(FIGURES)],
        *([name, *figure_cells(row)] for name, row in evaluation["figures"].items()),
    ]
    table = "\n".join(f"| {' | '.join(cells)} |" for cells in rows)
    return f"{evaluation['method']}\n\n{table}\n\n{evaluation['verdict']}"
