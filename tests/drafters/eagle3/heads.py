"""Tiny random heads, and a target for them."""

from dataclasses import replace
from pathlib import Path

import torch

from hf_hybrid_spec import Eagle3Head
from hf_hybrid_spec.drafters.eagle3.config import HeadConfig
from hf_hybrid_spec.training.eagle3.unroll import unrolled
from tests import tiny

REFERENCE = Path(__file__).with_name("reference")
LAYERS = 8  # so that the usual three states are distinct: 2, 4 and 5
VOCAB = 12  # so small that a random head's tree holds the target's token


def target(architecture="llama", **changes):
    if kinds := tiny.ARCHITECTURES[architecture].get("layer_types"):
        changes["layer_types"] = kinds * (LAYERS // 2)
    return tiny.build(architecture, **{"num_hidden_layers": LAYERS, "vocab_size": VOCAB} | changes)


def head(vocab=VOCAB, embeddings=False, layer=None, **changes):
    sizes = {"vocab_size": vocab, "hidden_size": 32, "intermediate_size": 24, "head_dim": 6}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = HeadConfig.from_dict({**sizes, "draft_vocab_size": vocab - 1, **(layer or {})})
    with torch.random.fork_rng():
        torch.manual_seed(0)
        result = Eagle3Head(replace(config, **changes), embeddings).requires_grad_(False)
        for weight in result.parameters():
            weight.normal_(float(weight.ndim == 1), 0.2)
    result.d2t[1:] = 1  # every token but 1
    return result


@torch.no_grad()
def recomputed(model, head, ids, path, known=0):
    """The head's logits after `ids` and then the drafted `path`, with no cache and no hook.

    It is not shown the features of the first `known` tokens.
    """
    states = model(torch.tensor([ids[:-1]]), output_hidden_states=True).hidden_states
    layers = head.config.layer_ids or [2, 4, 5]
    features = torch.cat([states[index][0, known:] for index in layers], 1)
    root = len(features) - 1
    features = torch.nn.functional.pad(features, (0, 0, 0, len(path)))  # rows that it cannot see
    embed = head.embed_tokens or model.get_input_embeddings()
    embedded = embed(torch.tensor([*ids[1 + known :], *path]))
    *_, logits = unrolled(head, features, embedded, len(path) + 1, root)
    return logits[0]
