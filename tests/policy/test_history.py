import pickle
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch

from hf_hybrid_spec import History
from hf_hybrid_spec.policy.context import PolicyConfig, TargetInfo, TargetState
from hf_hybrid_spec.policy.cost import FixedCost
from hf_hybrid_spec.policy.draft import ROOT, Draft, Outcome
from hf_hybrid_spec.policy.request import Request
from hf_hybrid_spec.policy.sources.history import store_of
from hf_hybrid_spec.policy.sources.recycled import RecycledTokens
from hf_hybrid_spec.policy.speculator import Speculator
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
    request.tokens += [2, 3]
    request.learn(Outcome(Draft(), [], [2, 3], {ROOT: {2: 1.0}}), recycle=True)
    request.finish()
    assert len(history) == 0
    assert Request(0, [1], 10, history).recycled.after((0, 0, 1)) == ({}, {}, {})


def test_rejected_nodes_are_recycled_but_accepted_ones_win():
    request = Request(0, [1], 10, None)
    draft = Draft([5, 6, 5], [ROOT, ROOT, 1], ["suffix"] * 3)
    tops = {ROOT: {5: 1.0}, 0: {7: 1.0}, 1: {8: 1.0}, 2: {9: 1.0}}
    request.tokens += [5, 7]
    request.learn(Outcome(draft, [0], [5, 7], tops), recycle=True)
    assert request.recycled.after((0, 0, 6))[0] == {8: 1.0}
    assert request.recycled.after((1, 6, 5)) == ({7: 1.0}, {9: 1.0}, {9: 1.0})


@pytest.mark.parametrize("capacity", [2, 7, 500])
def test_recycled_tokens_equal_a_dictionary_that_forgets_the_oldest(capacity):
    rng, recycled, expected = random.Random(0), RecycledTokens(capacity), {}
    for _ in range(3000):
        context = tuple(rng.choices([-1, *range(10), 2**31 - 1], k=3))
        top = {token: rng.randrange(9) / 8 for token in rng.sample(range(99), rng.randint(1, 8))}
        runs = [context[2:], context[1:], context]
        assert list(recycled.after(context)) == [expected.get(run, {}) for run in runs]
        recycled.update(context, Outcome(Draft(), [], [0], {ROOT: top}))
        for run in runs:
            expected.pop(run, None)
            expected[run] = top
        expected = dict(list(expected.items())[-capacity:])
    assert pickle.loads(pickle.dumps(recycled)).entries() == list(expected.items())


def test_a_full_history_holds_the_latest_texts_that_fit():
    rng, history, texts = random.Random(0), History(max_tokens=2500), []
    for _ in range(150):
        sizes = rng.choices([1, 30, 200, 1500], [9, 9, 9, 1], k=rng.randint(1, 4))
        new = [rng.choices(range(50), k=size) for size in sizes]
        history.warm(new)
        texts += new
        while sum(len(text) + 1 for text in texts) > 2500:
            del texts[0]
        found = Request(0, [7], 10, history).matches(2500)[1]
        pairs = [pair for text in texts for pair in pairwise(text)]
        assert [match.following[0] for match in found] == [b for a, b in pairs[::-1] if a == 7]
    twin = pickle.loads(pickle.dumps(history))
    assert len(twin) == sum(len(text) + 1 for text in texts)
    assert drafted_after(twin, texts[-1]) == drafted_after(history, texts[-1])


def test_threads_draft_from_a_history_that_others_fill_and_clear():
    history, text = History(max_tokens=400), list(range(100, 160))

    def work(job):
        speculator, drafts = Speculator(history=history), []
        policy = speculator.policy(PolicyConfig(), TargetInfo(FixedCost({1: 1})), TargetState())
        for step in range(300):
            policy.add(request := speculator.request(0, text[:5], 60))
            drafts.append(draft := policy.propose({0: 50})[0])
            request.tokens += text[5:]
            policy.observe({0: Outcome(draft, [], text[5:], {ROOT: {text[5]: 1.0}})})
            policy.remove(0)
            if (step + job) % 37 == 0:
                history.clear()
            history.warm([text])
        return drafts

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            drafts = [draft for from_thread in pool.map(work, range(4)) for draft in from_thread]
    finally:
        sys.setswitchinterval(interval)
    assert all(draft.tokens == text[5 : 5 + len(draft)] for draft in drafts)
    assert sum(map(bool, drafts)) > len(drafts) / 2 and len(history) <= 400


def test_a_lower_limit_applies_at_once_and_the_file_loads(tmp_path):
    history, path = History(), tmp_path / "history.safetensors"
    history.warm([list(range(start, start + 20)) for start in range(5)])
    store_of(history).max_tokens = 50  # as an earlier release lowered it
    history.save(path)
    assert len(History.load(path)) == 105
    history.max_tokens = 50
    history.save(path)
    assert (len(history), len(History.load(path)), History.load(path).max_tokens) == (42, 42, 50)
    with pytest.raises(ValueError, match="`max_tokens`"):
        history.max_tokens = 0
