"""A tool-calling agent that passes the whole chat at each turn. Only what is new is run.

Run: python examples/agent.py [TARGET]
"""

import re
import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_hybrid_spec import HybridCandidateGenerator

STOCK = {"lamp": 4, "chair": 0, "desk": 12}
# Small models need to be shown the tool.
OPENING = [
    {"role": "system", "content": "You answer questions on a warehouse by calling count_stock."},
    {"role": "user", "content": "Check the stock of the item lamp."},
    {"role": "assistant", "content": '<tool_call>count_stock(item="lamp")</tool_call>'},
    {"role": "user", "content": "Tool result for lamp: 4"},
    {"role": "assistant", "content": "The warehouse has 4 units of the item lamp."},
]


def main(name: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    generator, chat = HybridCandidateGenerator(), list(OPENING)

    def say(text: str) -> str:
        chat.append({"role": "user", "content": text})
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        output = model.generate(**inputs, max_new_tokens=32, candidate_generator=generator)
        reply = tokenizer.decode(
            output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True
        )
        chat.append({"role": "assistant", "content": reply})
        print(f"> {text}\n{reply}\n{generator.last_stats}\n")
        return reply

    for item in "desk", "chair":
        reply = say(f"Check the stock of the item {item}.")
        if call := re.search(r'count_stock\(item="(\w+)"\)', reply):
            say(f"Tool result for {call[1]}: {STOCK.get(call[1], 'unknown item')}")


if __name__ == "__main__":
    main(*sys.argv[1:])
