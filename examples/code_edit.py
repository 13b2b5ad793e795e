"""A code edit. Run: python examples/code_edit.py [TARGET [DRAFT_MODEL]]"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_hybrid_spec import HybridCandidateGenerator

PROMPT = """Add type hints to this function.

def clamp(value, lowest, highest):
    if value < lowest:
        return lowest
    if value > highest:
        return highest
    return value
"""


def main(name: str = "HuggingFaceTB/SmolLM2-360M-Instruct", draft: str | None = None) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": PROMPT}], add_generation_prompt=True, return_tensors="pt"
    )

    generator = HybridCandidateGenerator(assistant_model=draft)
    output = model.generate(**inputs, max_new_tokens=64, candidate_generator=generator)

    print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
    print(generator.last_stats)


if __name__ == "__main__":
    main(*sys.argv[1:])
