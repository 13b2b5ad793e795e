"""Running the code in docs/recipes.md."""

import re
from pathlib import Path

LIGHT = "A pipeline", "Text that the answer may copy"
HEAVY = "JSON, with xgrammar", "JSON, with outlines", "smolagents", "lm-eval", "TRL's GRPO"
SERVED = "An OpenAI client"
_PAGE = (Path(__file__).parents[1] / "docs" / "recipes.md").read_text()
CODE = dict(re.findall(r"^#+ ([^\n]*)\n.*?```python\n(.*?)```", _PAGE, re.DOTALL | re.MULTILINE))


def run(*pieces, names=None):
    exec("\n".join(pieces), names := names or {"__name__": "recipe"})
    return names


def assert_speculated(generator):
    print(total := generator.total_stats)
    assert not total.fallbacks and total.accepted.total() and total.target_passes < total.new_tokens


def assert_same(title):
    """The recipe's result is what it is without `attach`. Returns its variables."""
    code = CODE["Recipes"] + CODE[title]
    plain = run(re.sub(r"generator = attach\(.*|, prediction=text", "", code))
    ours = run(code)
    assert ours["result"] == plain["result"] and "generator" not in plain
    assert_speculated(ours["generator"])
    return ours
