"""Streaming from a thread. Run: python examples/streaming.py [TARGET]"""

import sys
from concurrent.futures import ThreadPoolExecutor

from transformers import AutoModelForCausalLM, AutoTokenizer, TextIteratorStreamer

from hf_hybrid_spec import HybridCandidateGenerator

PROMPT = "Fix the spelling: The meeting on Friday has been moved to the large confrence room."


def main(name: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": PROMPT}], add_generation_prompt=True, return_tensors="pt"
    )
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    generator = HybridCandidateGenerator()
    options = {"max_new_tokens": 40, "streamer": streamer, "candidate_generator": generator}

    with ThreadPoolExecutor() as pool:
        call = pool.submit(model.generate, **inputs, **options)
        for text in streamer:
            print(text, end="", flush=True)
        call.result()  # raises if the call did
    print(f"\n{generator.last_stats}")


if __name__ == "__main__":
    main(*sys.argv[1:])
