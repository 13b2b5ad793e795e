"""`hf-hybrid-spec generate`: one answer on standard output, statistics on standard error."""

import json
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from transformers import TextStreamer

from hf_hybrid_spec.cli import generate_file
from hf_hybrid_spec.cli.loading import encode, load_generator, load_model
from hf_hybrid_spec.data.batches import decoding
from hf_hybrid_spec.data.lines import MAX_RAW_ROW, read_pieces
from hf_hybrid_spec.data.prompts import Prompt
from hf_hybrid_spec.data.schemas import response_schema
from hf_hybrid_spec.hf.arguments import Arguments
from hf_hybrid_spec.hf.constraint import answer_rule, grammar_of_rule, json_rule
from hf_hybrid_spec.hf.errors import blaming
from hf_hybrid_spec.hf.vocabulary import Vocabulary
from hf_hybrid_spec.target.loading import load_tokenizer
from hf_hybrid_spec.target.model import left_padded

_FOR_FILES = (
    *("prompts", "output", "field", "limit", "workers", "ray_address"),
    *("template", "id_field", "encoding", "samples", "logprobs"),
)


def run(arguments: Namespace) -> int:
    if arguments.temperature is None:  # several greedy answers would all be the same
        arguments.temperature = 1.0 if (arguments.samples or 1) > 1 else 0.0
    if arguments.schema is not None:
        arguments.schema = _read_schema(arguments.schema)
    if arguments.prompt is None:
        if not (arguments.prompts and arguments.output):
            raise ValueError("Give a prompt, or --prompts and --output.")
        if arguments.prediction:
            raise ValueError('With --prompts, give each row a "prediction", not --prediction.')
        return generate_file.run(arguments)
    if given := [flag for flag in _FOR_FILES if getattr(arguments, flag) is not None]:
        raise ValueError(f"--{given[0].replace('_', '-')} does not go with a single prompt.")
    if not arguments.prompt.strip():
        raise ValueError("The prompt is empty.")
    prediction = [
        "".join(read_pieces(path, MAX_RAW_ROW, "UTF-8 text")) for path in arguments.prediction or ()
    ]
    with blaming("--schema"):
        rule = None if arguments.schema is None else answer_rule(arguments.schema)
    tokenizer = load_tokenizer(arguments.model)
    prompt = Prompt.from_text(arguments.prompt)
    if arguments.system:
        prompt.messages.insert(0, {"role": "system", "content": arguments.system})
    ((_, ids, budget),) = encode(arguments, [prompt], tokenizer)
    generator, model = load_generator(arguments, tokenizer), load_model(arguments)
    constrained = Arguments()
    Vocabulary(model, tokenizer).constrain(constrained, grammar_of_rule(rule))
    if arguments.seed is not None:
        torch.manual_seed(arguments.seed)
    model.generate(
        **left_padded([ids], model.device),
        **decoding(arguments.temperature),
        **constrained.settings,
        max_new_tokens=budget,
        logits_processor=constrained.processors,
        streamer=TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
        candidate_generator=generator,
        prediction=prediction,
    )
    print(f"\n{generator.last_stats}", file=sys.stderr)
    return 0


def _read_schema(path: Path) -> dict[str, Any]:
    """The file may also hold the `response_format` of a request, or its `json_schema`."""
    text = "".join(read_pieces(path, MAX_RAW_ROW, "UTF-8 text"))
    try:
        if not isinstance(schema := json.loads(text), dict):
            raise ValueError("it must hold a JSON object")
        if schema.get("type") in ("json_schema", "json_object"):
            schema = response_schema(schema)
        elif "schema" in schema and "type" not in schema:
            schema = response_schema({"type": "json_schema", "json_schema": schema})
        json_rule(schema)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"--schema {path}: {error}") from None
    return schema
