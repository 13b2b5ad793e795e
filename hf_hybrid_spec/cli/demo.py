"""`hf-hybrid-spec demo`."""

from argparse import Namespace
from typing import Any

from rich.console import Console
from rich.text import Text

from hf_hybrid_spec.bench.methods import PLAIN, Method
from hf_hybrid_spec.bench.summary import summarize
from hf_hybrid_spec.bench.timing import Case, measure
from hf_hybrid_spec.cli.loading import (
    BUILTIN_PROMPTS,
    encode,
    for_own_forward,
    load_generator,
    load_model,
)
from hf_hybrid_spec.data.prompts import read_prompts
from hf_hybrid_spec.policy.draft import MODEL, RECYCLED, SELF, SUFFIX, TARGET
from hf_hybrid_spec.target.loading import load_tokenizer

COLOURS = {SUFFIX: "green", RECYCLED: "cyan", MODEL: "magenta", SELF: "yellow", TARGET: "default"}


def run(arguments: Namespace) -> int:
    console = Console(highlight=False, markup=False)
    tokenizer = load_tokenizer(arguments.model)
    jobs = encode(arguments, read_prompts([BUILTIN_PROMPTS]), tokenizer)
    loaded = for_own_forward(arguments)
    generator = load_generator(loaded, tokenizer)
    model = load_model(loaded)
    methods = [Method(PLAIN), Method("ours", generator=generator)]
    names = [method.name for method in methods]
    console.print(f"{arguments.model} on {model.device}, {model.dtype}. Tokens by source:")
    console.print(*(Text(source, colour) for source, colour in COLOURS.items()), sep="  ")
    measurements = []
    for index, (prompt, ids, budget) in enumerate(jobs):
        console.rule(prompt.workload)
        console.print(prompt.messages[0]["content"] + "\n", style="dim")
        case = Case(index, prompt.workload, [ids], budget)
        with console.status("decoding plainly, then with the generator", refresh_per_second=1):
            plain, ours = (measure(model, method, case) for method in methods)
        measurements += [plain, ours]
        sources = generator.last_stats.token_sources if generator.last_stats else []
        console.print(coloured(tokenizer, ours.outputs[0], sources[0] if sources else []))
        row = summarize([plain, ours], names)[-1]
        console.print(
            f"\n{'Same output' if row.equal else 'DIFFERENT OUTPUT'}: {ours.tokens} tokens in "
            f"{ours.passes} passes, against {plain.passes}. {_speeds(row.decode, row.whole)}",
            style="bold" if row.equal else "bold red",
        )
    row = summarize(measurements, names)[-1]
    console.rule()
    console.print(f"{row.equal} of {row.compared} outputs equal plain decoding's.", style="bold")
    console.print(
        _speeds(row.decode, row.whole), "The first call includes the set-up.", style="bold"
    )
    return int(row.equal < row.compared)


def coloured(tokenizer: Any, tokens: list[int], sources: list[str]) -> Text:
    """The decoded text, in which each token's characters have the colour of its source."""
    text = Text(tokenizer.decode(tokens, skip_special_tokens=True))
    start = 0
    for count, source in enumerate(sources, 1):
        so_far = tokenizer.decode(tokens[:count], skip_special_tokens=True)
        end = len(so_far.rstrip("\N{REPLACEMENT CHARACTER}"))  # a token may end in a character
        text.stylize(COLOURS[source], start, end)
        start = max(start, end)
    return text


def _speeds(decode: float | None, whole: float | None) -> str:
    decoding = f"{decode:.2f}x decoding, " if decode else ""
    return f"Speed-up: {decoding}{whole:.2f}x the whole call."
