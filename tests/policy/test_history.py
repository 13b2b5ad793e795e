import pytest
import torch

from hf_hybrid_spec import History
from hf_hybrid_spec.policy.draft import ROOT, Draft, Outcome
from hf_hybrid_spec.policy.request import Request
from hf_hybrid_spec.policy.sources.recycled import RecycledTokens
from tests import tiny


def drafted_after(history, context):
    return [match.following[0] for match in Request(0, context, 10, history).matches(10)[1]]


def test_warming_takes_text_lists_and_tensors():
    history, tokenizer = History(), tiny.tokenizer()
    history.warm("ab", tokenizer)
    history.warm([[1, 2], torch.tensor([3, 4]), []])
    a, b = tokenizer.encode("ab")
    assert [drafted_after(history, [token]) for token in (a, 1, 3)] == [[b], [2], [4]]
    assert drafted_after(history, [2]) == []  # no draft runs from one text into the next


def test_the_cap_drops_the_oldest_whole_texts():
    history = History(max_tokens=10)
    for first in (10, 20, 30):
        history.warm([[first, first + 1, first + 2]])
    assert len(history) == 8
    assert [drafted_after(history, [first]) for first in (10, 20, 30)] == [[], [21], [31]]


def test_a_text_over_the_cap_keeps_its_end():
    history = History(max_tokens=10)
    history.warm([list(range(100))])
    assert len(history) == 10
    assert (drafted_after(history, [5]), drafted_after(history, [98])) == ([], [99])


@pytest.mark.parametrize("bad", ["text", 5, [1.5], [-1], None])
def test_a_bad_text_is_refused_and_nothing_is_added(bad):
    history = History()
    with pytest.raises(ValueError, match=r"`tokenizer`|`texts`"):
        history.warm([[1, 2], bad])
    assert len(history) == 0


def test_clearing_also_discards_what_a_running_call_writes():
    history = History()
    request = Request(0, [1], 10, history)
    history.clear()
    request.advance(Outcome(Draft(), [], [2, 3], {ROOT: {2: 1.0}}), recycle=True)
    request.finish()
    assert len(history) == 0
    assert Request(0, [1], 10, history).recycled.after((0, 0, 1)) == ({}, {}, {})


def test_rejected_nodes_are_recycled_but_accepted_ones_win():
    request = Request(0, [1], 10, None)
    draft = Draft([5, 6, 5], [ROOT, ROOT, 1], ["suffix"] * 3)
    tops = {ROOT: {5: 1.0}, 0: {7: 1.0}, 1: {8: 1.0}, 2: {9: 1.0}}
    request.advance(Outcome(draft, [0], [5, 7], tops), recycle=True)
    assert request.recycled.after((0, 0, 6))[0] == {8: 1.0}
    assert request.recycled.after((1, 6, 5)) == ({7: 1.0}, {9: 1.0}, {9: 1.0})


def test_recycled_tokens_forget_the_oldest():
    recycled = RecycledTokens(max_entries=6)
    recycled.update([((token,) * 3, {0: 1.0}) for token in range(5)])
    assert [any(recycled.after((token,) * 3)) for token in range(5)] == [False] * 3 + [True] * 2
