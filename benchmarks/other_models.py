"""Vision-language, encoder-decoder and speech models, beside Transformers' own speculation.

Greedy, in float32. The methods take turns on each input, after a warm-up on another. Decoding is
timed from the first new token. Speech needs the program espeak-ng, and the page needs Pillow.

    python benchmarks/other_models.py page grammar speech
    python benchmarks/other_models.py summary --articles workloads/test/summarize.jsonl
"""

import argparse
import subprocess
import tempfile
import textwrap
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import transformers
from PIL import Image, ImageDraw
from scipy.io import wavfile
from scipy.signal import resample_poly

from hf_hybrid_spec import HybridCandidateGenerator
from hf_hybrid_spec.data.prompts import read_prompts

PASSAGES = [  # the first is the warm-up
    "The library opens at nine and closes at six. Books may be kept for three weeks, and are "
    "renewed at the desk or by telephone.",
    "The ferry leaves the harbour every morning at seven, unless the wind is too strong. It "
    "carries mail, bread and a few passengers to the islands, and it returns before dark. In "
    "winter the crossing takes almost two hours, because the captain has to steer around the ice. "
    "Tickets are sold on board, and children under twelve travel for free.",
    "Our team moved the billing service to the new database last week. The migration was planned "
    "for Sunday night, when few customers are online. Two invoices were sent twice, and we have "
    "apologised to the people who received them. Since then the service has answered requests "
    "faster than before, and nobody has reported any further problems.",
    "Tomatoes need a lot of sun and regular watering. The seeds are usually sown indoors in March, "
    "and the young plants are moved outside when the last frost has passed. Most gardeners tie the "
    "stems to a stick and remove the side shoots. The first fruit is ripe in July, and a healthy "
    "plant keeps producing until the end of September.",
]
MISTAKES = {" are ": " is ", " has ": " have ", " were ": " was ", "takes": "take"}
LOOKUPS = {f"lookup of {n}": {"prompt_lookup_num_tokens": n} for n in (3, 10)}


class Task(NamedTuple):
    model: Any
    inputs: list[dict[str, Any]]
    peers: dict[str, dict[str, Any]]
    drafter: Any = None


def load(auto: str, name: str) -> Any:
    return getattr(transformers, f"AutoModelFor{auto}").from_pretrained(name, dtype="float32")


def page(_: Any) -> Task:
    name, inputs = "HuggingFaceTB/SmolVLM-256M-Instruct", []
    processor = transformers.AutoProcessor.from_pretrained(name, size={"longest_edge": 1024})
    for text in PASSAGES:
        image = Image.new("RGB", (1024, 512), "white")
        ImageDraw.Draw(image).text((40, 40), textwrap.fill(text, 60), "black", font_size=32)
        content = [{"type": "image"}, {"type": "text", "text": "Transcribe all the text."}]
        chat = processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        inputs.append(dict(processor(text=chat, images=[image], return_tensors="pt")))
    return Task(load("ImageTextToText", name), inputs, LOOKUPS)


def grammar(_: Any) -> Task:
    name, inputs = "google/flan-t5-base", []
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for text in PASSAGES:
        for right, wrong in MISTAKES.items():
            text = text.replace(right, wrong)
        inputs.append(dict(tokenizer(f"Fix the grammar: {text}", return_tensors="pt")))
    assistant = {"assistant_model": load("Seq2SeqLM", "google/flan-t5-small")}
    return Task(load("Seq2SeqLM", name), inputs, LOOKUPS | {"assistant": assistant})


def summary(articles: Path) -> Task:
    name = "facebook/bart-large-cnn"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = [prompt.messages[-1]["content"] for prompt in list(read_prompts([articles]))[:4]]
    options = {"truncation": True, "max_length": 1024, "return_tensors": "pt"}
    return Task(load("Seq2SeqLM", name), [dict(tokenizer(t, **options)) for t in texts], LOOKUPS)


def speech(_: Any) -> Task:
    name, inputs = "openai/whisper-small", []
    processor = transformers.AutoProcessor.from_pretrained(name)
    for text in PASSAGES:
        with tempfile.NamedTemporaryFile(suffix=".wav") as file:
            subprocess.run(["espeak-ng", "-v", "en-us", "-w", file.name, text], check=True)
            rate, samples = wavfile.read(file.name)
        audio = resample_poly(samples / 2**15, 16_000, rate)
        features = processor(audio, sampling_rate=16_000, return_tensors="pt")
        inputs.append({**features, "language": "en"})
    drafter = load("SpeechSeq2Seq", "openai/whisper-tiny")
    peers = {"assistant": {"assistant_model": drafter}}
    return Task(load("SpeechSeq2Seq", name), inputs, peers, drafter)


TASKS: dict[str, Callable[[Any], Task]] = {f.__name__: f for f in (page, grammar, summary, speech)}


class Clock(list[float]):
    """A streamer. It gets the prompt, and then the new tokens."""

    def put(self, _: Any) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def race(name: str, task: Task) -> None:
    ours = {"ours": HybridCandidateGenerator()}
    if task.drafter is not None:
        ours["ours with the drafter"] = HybridCandidateGenerator(task.drafter)
    methods = {"plain": {}, **task.peers} | {n: {"candidate_generator": g} for n, g in ours.items()}
    rows = defaultdict[str, list[tuple[float, float, bool]]](list)
    greedy = {"max_new_tokens": 128, "do_sample": False, "num_beams": 1}
    for inputs in task.inputs:
        for method, options in list(methods.items()):
            start, clock = time.perf_counter(), Clock()
            try:
                output = task.model.generate(**inputs, **greedy, **options, streamer=clock)
            except ValueError as error:
                if method not in task.peers:
                    raise
                print(f"| {name} | {method} | raises: {error} | | |")
                del methods[method]
                rows.pop(method, None)
                continue
            end = time.perf_counter()
            if method == "plain":
                plain, decode, whole = output, end - clock[1], end - start
            rows[method].append(
                (decode / (end - clock[1]), whole / (end - start), output.equal(plain))
            )
    for method, (_, *timed) in list(rows.items())[1:]:
        decodes, wholes, equal = zip(*timed, strict=True)
        ratios = f"{geometric_mean(decodes):.2f} | {geometric_mean(wholes):.2f}"
        print(f"| {name} | {method} | {ratios} | {sum(equal)} of {len(equal)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--articles", type=Path, help="a prompt file of news, for `summary`")
    arguments = parser.parse_args()
    if "summary" in arguments.tasks and arguments.articles is None:
        parser.error("`summary` needs --articles")
    transformers.logging.set_verbosity_error()
    print("| task | method | decode | whole call | equal to plain |\n|---|---|---:|---:|---:|")
    for name in arguments.tasks:
        race(name, TASKS[name](arguments.articles))


if __name__ == "__main__":
    main()
