"""Whole calls on prompts that begin alike: a file of them in order, and a tool-calling chat.

The chat is passed whole at each turn. Its system prompt lists tools for about 1,500 tokens.
"""

import argparse
import itertools
import json
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_hybrid_spec import HybridCandidateGenerator
from hf_hybrid_spec.bench.methods import Method
from hf_hybrid_spec.bench.timing import Case, measure
from hf_hybrid_spec.data.prompts import read_prompts

SYSTEM_TOKENS, NEW_TOKENS = 1500, 96
THINGS = ("order", "invoice", "customer", "shipment", "refund", "coupon", "review", "supplier")
DEEDS = {"get": "Look up", "cancel": "Cancel", "archive": "Archive", "flag": "Flag", "copy": "Copy"}
RULES = (
    "You are a shop's assistant. To use a tool, reply only with "
    '<tool_call>{"name": ..., "arguments": {...}}</tool_call>. After a tool result, tell the user '
    "what it says. Your tools:\n"
)
TURNS = (
    "Look up the order with the id A-1041.",
    'Tool result: {"id": "A-1041", "status": "packed", "shipment": "S-77", "total": 58.20}',
    "Now look up the shipment with the id S-77.",
    'Tool result: {"id": "S-77", "carrier": "rail", "arrives": "Friday"}',
    "That is too late. Cancel the order.",
    'Tool result: {"id": "A-1041", "status": "cancelled", "refund": "R-5"}',
)


def system_prompt(tokenizer: Any) -> str:
    text = RULES
    for (deed, words), thing in itertools.product(DEEDS.items(), THINGS):
        if len(tokenizer.encode(text)) < SYSTEM_TOKENS:
            parameters = {"id": {"type": "string", "description": f"The id of the {thing}."}}
            tool = {"name": f"{deed}_{thing}", "description": f"{words} one {thing}."}
            text += json.dumps(tool | {"parameters": parameters}) + "\n"
    return text


class Race:
    def __init__(self, model: Any, title: str) -> None:
        self._model, self._generator, self._ratios = model, HybridCandidateGenerator(), []
        print(f"{title}\n| call | prompt | reused | new tokens | plain, s | times plain | equal |")

    def run(self, ids: list[int], budget: int) -> list[int]:
        methods = Method("plain"), Method("ours", generator=self._generator)
        plain, ours = (
            measure(self._model, method, Case(0, "", [ids], budget)) for method in methods
        )
        slow, fast = (call.first_seconds + call.decode_seconds for call in (plain, ours))
        self._ratios.append(slow / fast)
        cells = len(self._ratios), len(ids), self._generator.last_stats.reused_tokens, ours.tokens
        figures = f"{slow:.1f}", f"{slow / fast:.2f}", ours.outputs == plain.outputs
        print("|", " | ".join(map(str, (*cells, *figures))), "|", flush=True)
        return plain.outputs[0]

    def report(self) -> None:
        later = self._ratios[1:]
        print(f"After the first: {geometric_mean(later):.2f}, and at least {min(later):.2f}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--prompts", type=Path, nargs="*", default=[])
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype="float32")
    for path in arguments.prompts:
        race = Race(model, path.name)
        for prompt in read_prompts([path]):
            race.run(prompt.encode(tokenizer), prompt.budget(NEW_TOKENS))
        race.report()
    race, chat = Race(model, "chat"), [{"role": "system", "content": system_prompt(tokenizer)}]
    for turn in TURNS:
        chat.append({"role": "user", "content": turn})
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        reply = tokenizer.decode(race.run(ids, NEW_TOKENS), skip_special_tokens=True)
        chat.append({"role": "assistant", "content": reply})
    race.report()


if __name__ == "__main__":
    main()
