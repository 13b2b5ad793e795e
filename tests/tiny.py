"""Tiny random models, and the comparison with plain generate() that most tests make."""

import copy
import functools
from contextlib import contextmanager
from unittest import mock

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from hf_hybrid_spec import History, HybridCandidateGenerator
from hf_hybrid_spec.backends import probe
from hf_hybrid_spec.target import provenance

VOCAB = 96
FLAT = {1: 1.0}
CACHE = "cache" if hasattr(transformers.generation.GenerateDecoderOnlyOutput, "cache") else (
    "past_key_values"
)  # fmt: skip
_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "initializer_range": 0.2,  # large enough for the context to matter
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "tie_word_embeddings": False,
}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 64}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
ARCHITECTURES = {
    "llama": _HEADS,
    "qwen3": {**_HEADS, "head_dim": 8},
    "gpt2": {"num_attention_heads": 4},
    "mistral": {**_HEADS, "sliding_window": 6},
    "gemma3_text": {
        **_HEADS,
        "head_dim": 8,
        "sliding_window": 6,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "mixtral": {**_HEADS, "num_local_experts": 4},
    "lfm2": {**_HEADS, "layer_types": ["conv", "full_attention"]},
    "qwen3_next": {
        **_HEADS,
        **_EXPERTS,
        "head_dim": 8,
        "shared_expert_intermediate_size": 16,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "layer_types": ["linear_attention", "full_attention"],
    },
    "bloom": {"n_head": 4},
    "mpt": {"n_heads": 4},
    "gpt_neo": {"num_heads": 4, "attention_types": [[["global", "local"], 1]], "window_size": 8},
    "mamba": {"state_size": 4},
    "doge": _HEADS,
}


def build(architecture="llama", attention=None, seed=0, **changes):
    options = _COMMON | ARCHITECTURES[architecture] | changes
    config = transformers.AutoConfig.for_model(architecture, **options)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    return model.eval()


shared = functools.cache(build)  # for tests that leave the model as it is


def imitator(model, noise=0.02):
    """A drafter that often agrees with `model`, but not always."""
    drafter, generator = copy.deepcopy(model), torch.Generator().manual_seed(1)
    with torch.no_grad():
        for weight in drafter.parameters():
            weight += noise * torch.randn(weight.shape, generator=generator)
    return drafter


def tokenizer(letters=None):
    """One character a token."""
    letters = letters or [chr(code) for code in range(32, 32 + VOCAB - 2)]
    vocabulary = {token: index for index, token in enumerate(["<pad>", "<s>", *letters])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<s>"))
    core.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    core.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        bos_token="<s>",
        padding_side="left",
        model_input_names=["input_ids", "attention_mask"],
    )


def prompts(*lengths, seed=0, vocab=VOCAB):
    """Random prompts, padded on the left."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(2, vocab, (len(lengths), max(lengths)), generator=generator)
    mask = (torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]).long()
    return {"input_ids": ids * mask, "attention_mask": mask}


def primed(sequences, **options):
    """A generator that has seen these outputs, and two wrong versions of each.

    The wrong ones outnumber the right one, so accepted paths run through side branches.
    """
    history = History()
    for row, ids in enumerate(sequences.tolist()):
        for period in (7 + row, 7 + row, None):
            wrong = [period and index % period == period - 1 for index in range(len(ids))]
            history.warm([[(t + 1) % VOCAB if w else t for t, w in zip(ids, wrong, strict=True)]])
    return HybridCandidateGenerator(**{"history": history, "cost": FLAT, **options})


def vouching():
    """Within it, the tests' own hooks count as a stock library's."""
    libraries = {*provenance._HOOK_LIBRARIES, "tests"}
    return mock.patch.object(provenance, "_HOOK_LIBRARIES", libraries)


@contextmanager
def counting(model):
    """The shape of the ids in each forward pass, but for a probe's. Its hook is vouched for."""
    shapes, unnoticed = [], probe._unnoticed

    @contextmanager
    def uncounted(probed):
        before = len(shapes)
        with unnoticed(probed):
            yield
        del shapes[before:]

    def count(_, args):
        shapes.append(tuple(args[0].shape))

    with (
        vouching(),
        mock.patch.object(probe, "_unnoticed", uncounted),
        model.get_input_embeddings().register_forward_pre_hook(count),
    ):
        yield shapes


def assert_speculated(generator, columns):
    stats = generator.last_stats
    assert stats.fallback_reason is None
    assert stats.accepted.total() > 0
    assert stats.target_passes < columns


def assert_same(model, inputs, generator=None, **options):
    """Plain decoding's tokens in fewer passes. Returns the tokens and the generator."""
    options = {"max_new_tokens": 30, **inputs, **options}
    torch.manual_seed(0)
    plain = model.generate(**options)
    generator = generator or primed(plain)
    torch.manual_seed(0)
    assert model.generate(**options, candidate_generator=generator).tolist() == plain.tolist()
    assert_speculated(generator, plain.shape[1] - inputs["input_ids"].shape[1])
    return plain, generator


def assert_same_up_to_a_tie(model, inputs, generator=None, tie=0.1):
    """A first difference must be where the two tokens' logits are within `tie` of their spread."""
    options = {"max_new_tokens": 30, **inputs}
    plain = model.generate(**options, return_dict_in_generate=True, output_logits=True)
    generator = generator or primed(plain.sequences)
    ours = model.generate(**options, candidate_generator=generator)
    assert_speculated(generator, 30)
    start = inputs["input_ids"].shape[1]
    for row, (expected, got) in enumerate(zip(plain.sequences, ours, strict=True)):
        for column in (expected != got).nonzero()[:1, 0].tolist():
            logits = plain.logits[column - start][row]
            assert logits[expected[column]] - logits[got[column]] <= tie * logits.std()


def assert_unpatched(model):
    for module in model.modules():
        assert not {"forward", "_compiled_call_impl"} & vars(module).keys()
