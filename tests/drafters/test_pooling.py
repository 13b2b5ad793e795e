"""Target passes with a drafter that is right at 70% of the places. `pytest -s` prints them."""

import random
from functools import partial

import pytest
import torch
from torch.nn.functional import normalize
from transformers import GenerationConfig

from hf_hybrid_spec import History, HybridCandidateGenerator, ModelCandidateGenerator
from hf_hybrid_spec.drafters.dflash.muse import as_network
from tests import tiny
from tests.drafters import networks
from tests.drafters.networks import with_dflash, with_gemma, with_mtp

VOCAB, TOKENS = 512, 128
PROMPT = tiny.prompts(16, vocab=VOCAB)
_MARK = 1e4  # a Gemma 4 assistant has one position, so its state is made to count the depth


def rigged(pair, share, seconds=0.5, seed=0):
    """The target's text. The network itself is changed, so it says the same in any loop.

    Its first choice is right at `share` of the places, and its second at `seconds` of the others.
    """
    head = pair.target.lm_head.weight
    head.copy_(normalize(head))
    text = pair.target.generate(**PROMPT, max_new_tokens=TOKENS)[0].tolist()
    wrong = random.Random(seed).sample(range(16, len(text)), round((1 - share) * TOKENS))
    true, near = torch.tensor(text + [2] * 99), wrong[: round(seconds * len(wrong))]
    first, second = true.clone(), (true + 3) % VOCAB
    first[wrong], second[near] = (true[wrong] + 7) % VOCAB, true[near]
    states = 10 * head[first] + 8.5 * head[second] if share < 1 else 30 * head[first]

    def block(_, args, given, output):
        output.last_hidden_state = states[given["position_ids"][:, -output[0].shape[1] :]]

    def block_in_our_loop(_, args, output):
        return states[args[2][:, -output.shape[1] :]]

    def single_position(_, args, given, output):
        depths = (given["inputs_embeds"][..., -1] - _MARK).clamp(min=0).long() + 1
        output.logits = states[given["position_ids"] + depths] @ head.T
        output.last_hidden_state[..., -1] = _MARK + depths

    def layer(_, args, given, output):
        return states[given["position_ids"] + 1]

    if "use_mtp" in pair.asking:
        for module in pair.network.layers:
            module.register_forward_hook(layer, with_kwargs=True)
    elif "speculation_type" in pair.asking:
        pair.network.register_forward_hook(block, with_kwargs=True)
        as_network(pair.network).register_forward_hook(block_in_our_loop)
    else:
        pair.network.register_forward_hook(single_position, with_kwargs=True)
    return text


def passes(pair, text, generator):
    with networks.lending():
        options = {**PROMPT, "max_new_tokens": TOKENS}
        if generator is not None:
            ours = pair.target.generate(**options, candidate_generator=generator)
            assert ours[0].tolist() == text
            return generator.last_stats.target_passes
        count = []
        with pair.target.register_forward_pre_hook(lambda *_: count.append(None)):
            pair.target.generate(**options, **pair.asking)
        return len(count)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (partial(with_dflash, block_size=16), "llama"),
        (with_gemma, "gemma4_unified_text"),
        (with_mtp, "deepseek_v3"),
    ],
)
def test_pooled_with_the_cache_it_beats_each_alone_and_transformers_own_loop(make, name):
    pair = make(name, VOCAB)
    pair.network.generation_config = GenerationConfig(num_assistant_tokens=16)
    text = rigged(pair, 0.7)
    edited = [token if index % 16 else 2 for index, token in enumerate(text)]
    theirs = passes(pair, text, None)
    alone = passes(pair, text, ModelCandidateGenerator(pair.assistant, cost=tiny.FLAT))
    for kind, earlier in ("novel", []), ("copying", [edited]):
        counts = []
        for assistant in None, pair.assistant:
            (history := History()).warm(earlier)
            generator = HybridCandidateGenerator(assistant, history=history, cost=tiny.FLAT)
            counts.append(passes(pair, text, generator))
        cache, pooled = counts
        print(f"\n{type(pair.network).__name__}, {kind}: {cache=} {alone=} {pooled=} {theirs=}")
        assert (cache < alone) == (kind == "copying")
        assert pooled <= min(cache, alone) and pooled < theirs


def test_a_block_that_is_right_is_taken_whole():
    pair = with_dflash(vocab=VOCAB, block_size=16)
    generator = ModelCandidateGenerator(pair.network, cost=tiny.FLAT)
    assert passes(pair, rigged(pair, 1), generator) == 1 + TOKENS // 16
    assert generator.last_stats.drafter_passes == TOKENS // 16
