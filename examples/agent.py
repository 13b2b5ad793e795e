"""A tool-calling agent that keeps its KV cache between turns.

Run: python examples/agent.py [TARGET]
"""

import re
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from hf_hybrid_spec import HybridCandidateGenerator

STOCK = {"lamp": 4, "chair": 0, "desk": 12}
# Small models need to be shown the tool. The turn markers below are SmolLM2's.
OPENING = [
    {"role": "system", "content": "You answer questions on a warehouse by calling count_stock."},
    {"role": "user", "content": "Check the stock of the item lamp."},
    {"role": "assistant", "content": '<tool_call>count_stock(item="lamp")</tool_call>'},
    {"role": "user", "content": "Tool result for lamp: 4"},
    {"role": "assistant", "content": "The warehouse has 4 units of the item lamp."},
]
TURN = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def main(name: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    generator, cache = HybridCandidateGenerator(), DynamicCache(config=model.config)
    ids = tokenizer.apply_chat_template(OPENING)["input_ids"]

    def say(text: str) -> str:
        """Only the new turn is prefilled: the cache holds all before it."""
        ids.extend(tokenizer.encode(TURN.format(text), add_special_tokens=False))
        output = model.generate(
            torch.tensor([ids]),
            attention_mask=torch.ones(1, len(ids), dtype=torch.long),
            past_key_values=cache,
            max_new_tokens=32,
            candidate_generator=generator,
        )
        new = output[0, len(ids) :].tolist()
        ids.extend(new + tokenizer.encode("\n", add_special_tokens=False))
        reply = tokenizer.decode(new, skip_special_tokens=True)
        print(f"> {text}\n{reply}\n{generator.last_stats}\n")
        return reply

    for item in "desk", "chair":
        reply = say(f"Check the stock of the item {item}.")
        if call := re.search(r'count_stock\(item="(\w+)"\)', reply):
            say(f"Tool result for {call[1]}: {STOCK.get(call[1], 'unknown item')}")


if __name__ == "__main__":
    main(*sys.argv[1:])
