"""A batched pipeline with a warm history. Run: python examples/warm_pipeline.py [TARGET]"""

import sys

from transformers import pipeline

from hf_hybrid_spec import History, HybridCandidateGenerator

EARLIER_ANSWERS = ["The capital of Norway is Oslo.", "The capital of Peru is Lima."]
COUNTRIES = ["Kenya", "Japan", "Portugal", "Canada"]


def main(name: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    pipe = pipeline("text-generation", name, dtype="float32")
    history = History()
    history.warm(EARLIER_ANSWERS, pipe.tokenizer)
    generator = HybridCandidateGenerator(history=history)

    chats = [[{"role": "user", "content": f"What is the capital of {c}?"}] for c in COUNTRIES]
    options = {"batch_size": 2, "max_new_tokens": 16, "do_sample": False}
    for (answer,) in pipe(chats, **options, candidate_generator=generator):
        print(answer["generated_text"][-1]["content"])
    print(generator.last_stats)


if __name__ == "__main__":
    main(*sys.argv[1:])
