"""JSON schemas with fixed keys, and a processor for llguidance, which ships none."""

import functools

import llguidance
import llguidance.hf
import torch

from hf_hybrid_spec import HybridCandidateGenerator

CPU_COST = {1: 1.0, 8: 1.3, 16: 1.9, 64: 6.0}


def schema(**fields):
    fields = {
        key: {"type": field} if isinstance(field, str) else field for key, field in fields.items()
    }
    closed = {"required": list(fields), "additionalProperties": False}
    return {"type": "object", "properties": fields, **closed}


CASES = {
    "person": (
        "Give this as JSON: Maria Lopez, 34, is a civil engineer in Lisbon.",
        schema(first_name="string", last_name="string", age="integer", occupation="string"),
    ),
    "film": (
        "Recommend a film about space.",
        schema(
            film_title="string",
            director=schema(name="string", nationality="string"),
            release_year="integer",
            for_children="boolean",
            rating={"enum": ["poor", "fair", "excellent"]},
        ),
    ),
}


def assert_halved(model, tokenizer, case, make_processor):
    """A cold call gives plain decoding's tokens, in at most half of its passes."""
    text, json_schema = CASES[case]
    chat = [{"role": "user", "content": text}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    generator = HybridCandidateGenerator(cost=CPU_COST)
    plain, ours = (
        model.generate(
            **inputs,
            max_new_tokens=90,
            logits_processor=[make_processor(json_schema)],
            candidate_generator=candidate_generator,
        )
        for candidate_generator in (None, generator)
    )
    print(generator.last_stats)
    assert ours.equal(plain)
    assert 2 * generator.last_stats.target_passes <= generator.last_stats.new_tokens < 90


@functools.cache
def _vocabulary(tokenizer):
    return llguidance.hf.from_tokenizer(tokenizer)


class Guided:
    """One grammar a row. It holds from the `start`-th new token on."""

    def __init__(self, tokenizer, *grammars, start=0):
        convert = llguidance.LLMatcher.grammar_from_json_schema
        grammars = [
            convert(grammar) if isinstance(grammar, dict) else grammar for grammar in grammars
        ]
        self.matchers = [
            llguidance.LLMatcher(_vocabulary(tokenizer), grammar) for grammar in grammars
        ]
        self.calls = -start

    def __call__(self, ids, scores):
        self.calls += 1
        if self.calls < 1:
            return scores
        for matcher, token in zip(self.matchers, ids[:, -1].tolist(), strict=True):
            if self.calls > 1 and not matcher.is_stopped():
                assert matcher.consume_token(token)
        bias = [list(matcher.compute_logit_bias()) for matcher in self.matchers]
        return scores.masked_fill(torch.tensor(bias) == 0, -torch.inf)
