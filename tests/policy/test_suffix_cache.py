import random
from collections import Counter
from itertools import takewhile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_hybrid_spec.policy.sources.suffix_chain import MIN_PROBABILITY, best_chain
from hf_hybrid_spec.policy.sources.suffix_index import DEPTH, END, SuffixIndex

TOKEN = st.sampled_from([0, 1, 255, 256, 70_000])  # these sort differently byte by byte
TEXT = st.lists(TOKEN, min_size=1, max_size=90)
SEEDED = settings(max_examples=150, deadline=None, derandomize=True)


def brute_force(tokens, context):
    """(length, age, continuation) of every place that the end of `context` stands before."""
    found = []
    for place, token in enumerate(tokens):
        pairs = zip(tokens[:place][::-1], context[::-1][:DEPTH], strict=False)
        length = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        if length and token != END:
            found.append((length, len(tokens) - place, until_end(tokens[place : place + DEPTH])))
    return sorted(found, key=lambda match: (-match[0], match[1]))


def until_end(tokens):
    return list(takewhile(lambda token: token != END, tokens))


def matches(index, context, limit=1000):
    return [(m.length, m.age, until_end(m.following)) for m in index.matches(context, limit)]


@SEEDED
@given(st.lists(TEXT, max_size=6), TEXT)
def test_matches_equal_brute_force_however_the_text_arrived(pieces, context):
    index, tokens = SuffixIndex(), []
    for piece in pieces:
        index.extend(piece)
        tokens += piece
        assert matches(index, tokens) == brute_force(tokens, tokens)
    assert matches(index, context) == brute_force(tokens, context)


@SEEDED
@given(st.lists(TEXT, min_size=2, max_size=5), TEXT, TEXT)
def test_matches_equal_brute_force_after_a_document_is_dropped(documents, later, context):
    tokens = [token for document in documents for token in [*document, END]]
    dropped = len(documents[0]) + 1
    index = SuffixIndex(tokens)
    index.sort()
    index.forget(1)
    index.extend([*later, END])
    assert matches(index.copy(), context) == matches(index, context)
    assert matches(index, context) == brute_force([*tokens[dropped:], *later, END], context)


@SEEDED
@given(TEXT, TEXT, st.integers(1, 5))
def test_a_limit_keeps_the_longest_matches(tokens, context, limit):
    lengths = [match[0] for match in matches(SuffixIndex(tokens), context, limit)]
    assert lengths == [match[0] for match in brute_force(tokens, context)[:limit]]


def test_a_limit_finds_the_same_places_however_the_text_arrived():
    rng, index, tokens = random.Random(0), SuffixIndex(), []
    for _ in range(300):
        piece = rng.choices(range(3), k=rng.randrange(1, 20))
        index.extend(piece)
        tokens += piece
        assert matches(index, tokens, 5) == matches(SuffixIndex(tokens), tokens, 5)


def test_one_token_repeated_matches_to_the_full_depth():
    tokens = [7] * 300
    assert matches(SuffixIndex(tokens), tokens) == brute_force(tokens, tokens)


def brute_force_score(tokens, context):
    best = 0.0
    found = brute_force(tokens, context)
    for length in {match[0] for match in found}:
        texts, chance, score = [text for n, _, text in found if n >= length], 1.0, 0.0
        for depth in range(length):
            counts = Counter(text[depth] for text in texts if depth < len(text))
            if not counts:
                break
            token, count = counts.most_common(1)[0]
            chance *= count / len(texts)
            if chance < MIN_PROBABILITY:
                break
            score, texts = score + chance, [t for t in texts if t[depth : depth + 1] == [token]]
        best = max(best, score)
    return best


@SEEDED
@given(TEXT, TEXT)
def test_the_chain_has_the_best_score_of_any_match_length(tokens, context):
    chain = best_chain((SuffixIndex(tokens).matches(context, 1000), []), DEPTH)
    assert chain.score == pytest.approx(brute_force_score(tokens, context))


def test_the_chain_follows_the_commonest_continuation():
    index = SuffixIndex([1, 2, 3, 4, END, 1, 2, 3, 4, END, 1, 2, 5, 6, END])
    chain = best_chain(([], index.matches([9, 1, 2], 10)), DEPTH)
    assert (chain.tokens, chain.counts, chain.from_history) == ([3, 4], [2, 2], True)
    assert chain.score == pytest.approx(4 / 3)
