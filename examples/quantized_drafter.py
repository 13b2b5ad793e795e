"""An int8 draft model, which cannot change the output. Needs the `quanto` extra.

Run: python examples/quantized_drafter.py [TARGET [DRAFT_MODEL]]
"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer, QuantoConfig

from hf_hybrid_spec import HybridCandidateGenerator

PROMPT = "In two sentences: why does ice float on water?"


def main(
    name: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    draft_name: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    draft = AutoModelForCausalLM.from_pretrained(
        draft_name, dtype="float32", quantization_config=QuantoConfig("int8"), device_map="cpu"
    )
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": PROMPT}], add_generation_prompt=True, return_tensors="pt"
    )

    # The drafter runs only while it pays for its time, so on a CPU it may soon be skipped.
    generator = HybridCandidateGenerator(assistant_model=draft)
    output = model.generate(**inputs, max_new_tokens=40, candidate_generator=generator)

    print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
    print(generator.last_stats)


if __name__ == "__main__":
    main(*sys.argv[1:])
