"""The model card of a trained head. It holds no text from the traces."""

from pathlib import Path

from hf_hybrid_spec.training.eagle3.fit import Recipe, Training
from hf_hybrid_spec.training.eagle3.unroll import STEPS


def card(training: Training, recipe: Recipe, name: str) -> bytes:
    config = training.head.config
    target = str(config.target_name)
    local = Path(target).exists()
    target = Path(target).name if local else target
    tokens = sum(len(text.ids) - text.start for _, text in training.texts)
    figures = ", ".join(f"{share:.1%}" for share in training.agreement())
    base = "" if local else f"base_model: {target}\n"
    return f"""---
library_name: hf-hybrid-spec
{base}tags: [eagle3, speculative-decoding]
---

# An EAGLE-3 head for {target}

It drafts tokens for that model, and cannot change its output. The layout is that of speculators.

```python
from hf_hybrid_spec import Eagle3Head, HybridCandidateGenerator

generator = HybridCandidateGenerator(assistant_model=Eagle3Head.from_pretrained("{name}"))
model.generate(**inputs, candidate_generator=generator)
```

## Training

`hf-hybrid-spec train-eagle3` ran {recipe.epochs} epochs over {tokens:,} tokens of \
{len(training.texts):,} traces, unrolled for {STEPS} steps, at a learning rate of \
{recipe.learning_rate:g}. The head reads the hidden states {config.layer_ids}, and drafts from \
{config.draft_vocab_size:,} tokens. Its weights may retain parts of the traces.

On {len(training.held_out)} other traces, its likeliest token is the target's likeliest in that \
vocabulary this often, from the first step to the last: {figures}.
""".encode()
