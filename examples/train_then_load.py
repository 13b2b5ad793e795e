"""Capture traces, train a predictor on them, and load it. Needs the `train` extra.

Run: python examples/train_then_load.py [TARGET]
Six prompts only show the steps, and `train` warns that they are too few.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from transformers import pipeline

from hf_hybrid_spec import HybridCandidateGenerator, capture_traces

CITIES = ["Oslo", "Lima", "Accra", "Hanoi", "Porto", "Quito", "Perth"]
PROMPT = "Fix the spelling: The night train to {} leaves from platfrom two at half past nine."


def main(name: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    pipe = pipeline("text-generation", name, dtype="float32")
    *earlier, later = ([{"role": "user", "content": PROMPT.format(city)}] for city in CITIES)
    options = {"max_new_tokens": 24, "do_sample": False}

    with tempfile.TemporaryDirectory() as folder:
        traces, predictor = Path(folder, "traces.jsonl"), Path(folder, "my-predictor")
        generator = HybridCandidateGenerator()
        with capture_traces(generator, traces):
            pipe(earlier, **options, candidate_generator=generator)

        command = [sys.executable, "-m", "hf_hybrid_spec"]  # the same as hf-hybrid-spec
        subprocess.run([*command, "train", "--traces", traces, "--output", predictor], check=True)
        tuned = HybridCandidateGenerator(predictor=predictor)

    print(pipe(later, **options, candidate_generator=tuned)[0]["generated_text"][-1]["content"])
    print(tuned.last_stats)


if __name__ == "__main__":
    main(*sys.argv[1:])
