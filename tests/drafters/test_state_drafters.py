"""MTP, DFlash and Gemma 4. Wrong wiring only lowers acceptance, so their logits are compared."""

import copy
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

import pytest
import torch
from transformers import GenerationConfig
from transformers.cache_utils import MtpCache

from hf_hybrid_spec import HybridCandidateGenerator, ModelCandidateGenerator
from hf_hybrid_spec.drafters.state_drafter import StateDrafter
from hf_hybrid_spec.policy.cost import MeasuredCost
from hf_hybrid_spec.policy.draft import Draft
from tests import exact, tiny
from tests.drafters import networks
from tests.drafters.networks import with_dflash, with_gemma, with_mtp

ONE, THREE = networks.prompts(9), networks.prompts(9, 1, 13)
KINDS = [with_dflash, with_gemma, with_mtp]
TREE = Draft.tree([(2,), (3,), (2, 4), (3, 4), (3, 5), (3, 4, 6), (2, 4, 7), (3, 4, 6, 8)])


@pytest.fixture(autouse=True)
def stored_layers():
    with networks.lending():
        yield


@pytest.fixture
def compared(monkeypatch):
    """At every `period`-th text, asks for Transformers' own chain too, and compares the logits."""

    def compare(pair, period=5):
        evaluate, texts, done = StateDrafter.evaluate, {}, set()

        def checked(self, drafts):
            tops = evaluate(self, drafts)
            for id in drafts:
                text = tuple(self.sequences[id].request.tokens)
                if texts.setdefault(text, len(texts)) % period == 0 and text not in done:
                    chain, expected = pair.drafted(text)
                    evaluate(self, {id: Draft.chain(chain[:-1])})
                    ours = torch.stack([self.scores(id, chain[:n]) for n in range(len(chain))])
                    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)
                    done.add(text)
            return tops

        monkeypatch.setattr(StateDrafter, "evaluate", checked)
        return done

    return compare


@pytest.mark.parametrize(
    ("make", "name", "inputs"),
    [
        (with_dflash, "llama", THREE),
        (with_dflash, "qwen3_5_text", ONE),
        (with_dflash, "gemma4_text", ONE),
        (with_gemma, "gemma4_text", THREE),
        (with_gemma, "gemma4_unified_text", ONE),
        (networks.with_gemma_and_vision, "gemma4_text", ONE),
        (with_mtp, "glm4_moe", THREE),
        (with_mtp, "deepseek_v3", THREE),
        (with_mtp, "mellum", ONE),
        (with_mtp, "inkling_text", ONE),
        (with_mtp, "qwen4_moe_text", ONE),
    ],
)
def test_logits_match_those_of_transformers_own_generator(compared, make, name, inputs):
    pair = make(name)
    texts, generator = compared(pair), HybridCandidateGenerator(cost=tiny.FLAT, max_draft_tokens=24)
    plain = pair.target.generate(**inputs, max_new_tokens=24)
    options = {**inputs, **pair.asking, "max_new_tokens": 24, "candidate_generator": generator}
    assert pair.target.generate(**options).equal(plain)
    assert generator.last_stats.drafted["model"] and len(texts) > 1
    tiny.assert_unpatched(pair.target)


@pytest.mark.parametrize("make", [*KINDS, partial(with_mtp, "deepseek_v3")])
def test_they_match_after_steps_that_the_cache_drafted(compared, make, monkeypatch):
    pair = make()
    plain = pair.target.generate(**ONE, max_new_tokens=46)
    generator = HybridCandidateGenerator(pair.assistant, policy="score", cost=tiny.FLAT)
    rule = "hf_hybrid_spec.policy.scheduling.rules.OneSourceRule._cache_draft"
    true = plain[0].tolist()

    def copies(self, id, depth):
        done = self.requests[id].generated
        return true[9 + done :][: min(depth, 8)] if 2 < done < 32 else []

    monkeypatch.setattr(rule, copies)
    texts = compared(pair, period=1)
    tiny.assert_same(pair.target, ONE, generator, max_new_tokens=46)
    lengths = sorted(map(len, texts))
    assert max(b - a for a, b in pairwise(lengths)) > 25


@pytest.mark.parametrize(("fast", "runner"), [(True, "fused"), (False, "trees")])
def test_a_gemma_assistant_reads_the_target_in_either_runner(compared, fast, runner):
    pair = with_gemma()
    generator = ModelCandidateGenerator(pair.assistant, cost=tiny.FLAT, fast_linear=fast)
    texts, options = compared(pair), {**THREE, "max_new_tokens": 12}
    plain = pair.target.generate(**options)
    assert pair.target.generate(**options, candidate_generator=generator).equal(plain)
    assert generator.last_stats.runner == runner and len(texts) > 1


def test_a_node_of_a_gemma_tree_gets_what_it_would_in_a_chain(monkeypatch):
    pair, evaluate, checked, tree = with_gemma(), StateDrafter.evaluate, [], TREE

    def twice(self, drafts):
        if not checked:
            evaluate(self, dict.fromkeys(drafts, tree))
            together = {path: self.scores(1, path) for path in tree.paths()}
            for path, scores in together.items():
                self.known[1], self._scored[1] = {(): self.known[1][()]}, {(): ()}
                evaluate(self, {1: Draft.chain(path)})
                checked.append(float((self.scores(1, path) - scores).abs().max()))
        return evaluate(self, drafts)

    monkeypatch.setattr(StateDrafter, "evaluate", twice)
    generator = ModelCandidateGenerator(pair.assistant, cost=tiny.FLAT)
    pair.target.generate(**THREE, max_new_tokens=3, candidate_generator=generator)
    assert max(checked) < 1e-4


def recomputed(pair, text, path):
    """MTP logits with no cache. Beyond its depth, the last layer goes on from its own output."""
    states = pair.target(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states[-1]
    last = len(pair.network.layers) - 1
    for depth in range(len(path) + 1):
        layer = min(depth, last)
        ids, cache = (
            torch.tensor([(text + path[:depth])[layer + 1 :]]),
            MtpCache(config=pair.network.config),
        )
        positions = layer + 1 + torch.arange(ids.shape[1])[None]
        outputs = pair.network.forward_layer(layer, states, positions, cache, ids)
        states = outputs if depth < last else torch.cat([states, outputs[:, -1:]], 1)
    return pair.network._project_to_logits(outputs[0, -1])


@pytest.mark.parametrize("name", ["glm4_moe", "deepseek_v3", "mellum", "inkling_text"])
def test_each_node_of_an_mtp_tree_gets_what_its_path_alone_gives(name, monkeypatch):
    pair, evaluate, said = with_mtp(name), StateDrafter.evaluate, {}
    paths = [(2,) * depth for depth in range(2, 9)]  # longer than a sliding window
    trees = {0: TREE, 1: TREE, 2: Draft.tree(TREE.paths()[1:] + paths)}

    def watched(self, drafts):
        if len(said) < 60:
            evaluate(self, {id: trees[id] for id in drafts})
            for id in drafts:
                text = tuple(self.sequences[id].request.tokens)
                said.update({(text, path): self.scores(id, path) for path in trees[id].paths()})
        return evaluate(self, drafts)

    monkeypatch.setattr(StateDrafter, "evaluate", watched)
    generator = ModelCandidateGenerator("mtp", cost=tiny.FLAT, max_draft_tokens=2)
    pair.target.generate(**THREE, max_new_tokens=8, candidate_generator=generator)
    assert len(said) >= 60
    for (text, path), scores in said.items():
        torch.testing.assert_close(scores, recomputed(pair, text, path), atol=1e-4, rtol=0)


def test_rows_and_nodes_share_the_passes_of_an_mtp_layer():
    pair, shapes = with_mtp(), []
    pair.network.layers[0].register_forward_hook(lambda *call: shapes.append(call[2].shape[:2]))
    generator = ModelCandidateGenerator("mtp", cost=tiny.FLAT)
    tiny.assert_same(pair.target, THREE, generator, max_new_tokens=8)
    assert len(shapes) == generator.last_stats.drafter_passes
    assert shapes[1][0] == 3 and shapes[1][1] > 1


@pytest.mark.parametrize("make", KINDS)
def test_rows_that_end_early_in_lockstep_and_a_prefilled_cache(make):
    pair = make()
    generator = HybridCandidateGenerator(pair.assistant, cost=tiny.FLAT, max_draft_tokens=8)

    def allowed(row, ids):
        return [1] if (row, len(ids)) == (0, 15) else list(range(2, networks.VOCAB))

    ending = {**THREE, "eos_token_id": 1, "prefix_allowed_tokens_fn": allowed}
    options = {"max_new_tokens": 12, "return_dict_in_generate": True, "output_scores": True}
    plain = pair.target.generate(**ending, **options).sequences
    options["candidate_generator"] = generator
    assert pair.target.generate(**ending, **options).sequences.equal(plain)
    assert generator.last_stats.drafter_passes
    first = pair.target.generate(**ONE, **options)
    options |= {tiny.CACHE: first[tiny.CACHE], "attention_mask": torch.ones_like(first.sequences)}
    second = pair.target.generate(first.sequences, **options)
    assert second.sequences.equal(pair.target.generate(**ONE, max_new_tokens=24))
    assert generator.last_stats.drafter_passes


def test_a_block_takes_one_pass_a_step_and_becomes_a_tree(monkeypatch):
    pair, drafts, after = with_dflash(), [], Draft.after
    monkeypatch.setattr(
        Draft, "after", lambda draft, stem: drafts.append(draft) or after(draft, stem)
    )
    generator = ModelCandidateGenerator(pair.network, cost=tiny.FLAT)
    tiny.assert_same(pair.target, ONE, generator)
    assert generator.last_stats.drafter_passes < generator.last_stats.target_passes
    levels = Counter(drafts[0].depths())
    assert levels[0] > 1 and levels[2] > 1 and max(levels) < pair.network.config.block_size - 1


@pytest.mark.parametrize("make", KINDS)
def test_rows_join_and_leave_and_prefixes_are_reused(compared, make):
    pair = make()
    shared = networks.prompts(70)["input_ids"][0].tolist()
    rows = [shared + [2 + row] * row for row in range(4)]
    config = GenerationConfig(max_new_tokens=10, eos_token_id=3)
    plain = [pair.target.generate(torch.tensor([row]), config)[0, len(row) :] for row in rows]
    generator = HybridCandidateGenerator(pair.assistant, cost=tiny.FLAT, max_draft_tokens=12)
    texts, two = compared(pair, 3), type("Batching", (), {"max_requests_per_batch": 2})
    ours = pair.target.generate_batch(rows, config, two, candidate_generator=generator)
    assert [output.generated_tokens for output in ours.values()] == [row.tolist() for row in plain]
    assert len(texts) > 1
    assert generator.last_stats.reused_tokens or generator.last_stats.runner == "chains"


@pytest.mark.parametrize(
    "make", [with_dflash, partial(with_gemma, "gemma4_unified_text"), with_mtp]
)
def test_sampling_keeps_the_targets_distribution(make, monkeypatch):
    pair = make(vocab=exact.VOCAB)
    monkeypatch.setattr(exact, "model", lambda: pair.target)
    generator = ModelCandidateGenerator(pair.assistant, cost=tiny.FLAT, max_draft_tokens=4)
    options = {"do_sample": True, "temperature": exact.TEMPERATURE, "max_new_tokens": exact.STEPS}
    options |= {"num_return_sequences": 150, "attention_mask": torch.ones_like(exact.PROMPT)}
    torch.manual_seed(0)
    drawn = pair.target.generate(exact.PROMPT, **options, candidate_generator=generator)
    assert generator.last_stats.accepted["model"] > 30
    assert exact.p_value(drawn[:, -exact.STEPS :]) > 0.01


@pytest.mark.parametrize("make", KINDS)
def test_a_drafter_that_costs_more_than_it_gains_is_rested(make, monkeypatch):
    pair, dear = make(), MeasuredCost(1)
    monkeypatch.setattr(dear, "of", lambda tokens: 1e9 + 0 * tokens)
    monkeypatch.setattr("hf_hybrid_spec.drafters.state_drafter.MeasuredCost", lambda _: dear)
    generator = HybridCandidateGenerator(pair.assistant, fast_linear=False)
    pair.target.generate(**ONE, max_new_tokens=30, candidate_generator=generator)
    assert generator.last_stats.target_passes > 2
    assert generator.last_stats.drafter_passes == 1


@pytest.mark.parametrize("make", KINDS)
def test_a_companion_judges_their_drafts(make):
    pair = make()
    options = {"companion_model": networks.target("llama"), "max_draft_tokens": 12}
    generator = ModelCandidateGenerator(pair.assistant, cost=tiny.FLAT, **options)
    tiny.assert_same(pair.target, ONE, generator, max_new_tokens=24)
    assert generator.last_stats.companion_passes


@pytest.mark.parametrize("make", KINDS)
def test_threads_share_a_drafter_in_bfloat16(make):
    pair = make()
    generator = ModelCandidateGenerator(pair.assistant, cost=tiny.FLAT, max_draft_tokens=12)
    if pair.assistant is pair.network:
        pair.network.bfloat16()

    def call(length):
        tiny.assert_same(pair.target, networks.prompts(length), generator, max_new_tokens=24)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(call, [5, 8]))
    tiny.assert_unpatched(pair.target)
    assert "create_attention_masks" not in vars(pair.network)


@pytest.mark.parametrize("make", [with_dflash, with_gemma])
def test_one_is_loaded_by_name_and_may_use_any_attention(compared, make, tmp_path):
    pair = make()
    pair.network.save_pretrained(tmp_path)
    flex = copy.deepcopy(pair.network)
    flex.config._attn_implementation = "flex_attention"
    for assistant in tmp_path, flex:
        texts = compared(pair, period=1)
        generator = ModelCandidateGenerator(assistant, cost=tiny.FLAT)
        pair.target.generate(**ONE, max_new_tokens=4, candidate_generator=generator)
        assert texts
    assert flex.config._attn_implementation == "flex_attention"
