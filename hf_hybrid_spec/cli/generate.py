"""`hf-hybrid-spec generate`: the answer on standard output, statistics on standard error."""

import sys
from argparse import Namespace

from transformers import TextStreamer

from hf_hybrid_spec.cli.loading import encode, load_generator, load_model, load_tokenizer
from hf_hybrid_spec.training.batches import left_padded
from hf_hybrid_spec.training.prompts import Prompt


def run(arguments: Namespace) -> int:
    if not arguments.prompt.strip():
        raise ValueError("The prompt is empty.")
    tokenizer = load_tokenizer(arguments.model)
    ((_, ids, budget),) = encode(arguments, [Prompt.from_text(arguments.prompt)], tokenizer)
    generator, model = load_generator(arguments, tokenizer), load_model(arguments)
    model.generate(
        **left_padded([ids], model.device),
        **({"temperature": arguments.temperature} if arguments.temperature else {}),
        do_sample=arguments.temperature > 0,
        max_new_tokens=budget,
        streamer=TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
        candidate_generator=generator,
    )
    print(f"\n{generator.last_stats}", file=sys.stderr)
    return 0
