"""The hooks, called as vLLM's model runner calls them, for a target whose outputs are scripted."""

import gc
import pickle
import weakref
from types import SimpleNamespace

import pytest
import torch

from hf_hybrid_spec import History, PayoffPredictor
from hf_hybrid_spec.policy.sources.history import store_of
from hf_hybrid_spec.policy.sources.suffix_index import END
from hf_hybrid_spec.vllm_plugin import proposer
from hf_hybrid_spec.vllm_plugin.options import Options
from hf_hybrid_spec.vllm_plugin.salts import send_salts
from hf_hybrid_spec.vllm_plugin.worker import CacheOnly, CacheOrDrafter
from tests import tiny

WIDTH, SLOTS, VOCAB, EOS, GUESS = 4, 3, 500, 2, 499
TEXT, OTHER = list(range(100, 160)), list(range(200, 260))
COPYING = [*TEXT, 7, *TEXT[:30]]  # a prompt that is halfway through a copy
WAVERING = [210, 211, 5, 210, 212, 6, 210, 213, 7, 210, 211, 9]


class Drafter:
    """Like vLLM's: it keeps its own buffers, and has -1 where it is asked for no tokens."""

    def propose(self, batch, *args, num_speculative_tokens=WIDTH, **kwargs):
        self.asked.append(num_speculative_tokens)
        self.draft_token_confidence_probs.fill_(0.25)
        shape = batch.num_reqs, 1 if num_speculative_tokens == 1 else WIDTH
        return torch.full(shape, GUESS if num_speculative_tokens else -1)

    def observe_verification(self, idx_mapping, num_sampled, num_rejected):
        self.graded = num_sampled.tolist(), num_rejected.tolist()


class Hybrid(CacheOrDrafter, Drafter):
    def __init__(self, *args):
        super().__init__(*args)
        self.asked, self.draft_token_confidence_probs = [], torch.empty(SLOTS, WIDTH)


class NewRequestData(SimpleNamespace):
    """Like vLLM's, it has no place for a request's salt."""

    @classmethod
    def from_request(cls, request, **fields):
        return cls(req_id=request.request_id, **fields)


send_salts(NewRequestData)


class Runner:
    def __init__(self, kind=CacheOnly, ranks=1, tokenizer=None, **options):
        self.states = SimpleNamespace(
            max_num_reqs=SLOTS,
            vocab_size=VOCAB,
            device="cpu",
            req_id_to_index={},
            index_to_req_id={},
            all_token_ids=SimpleNamespace(gpu=torch.zeros(SLOTS, 121, dtype=torch.int32)),
            total_len=SimpleNamespace(gpu=torch.zeros(SLOTS, dtype=torch.int32)),
        )
        spec = SimpleNamespace(
            num_speculative_tokens=WIDTH,
            speculator_options=options,
            enable_adaptive_verification=True,
        )
        parallel = SimpleNamespace(data_parallel_size=ranks)
        config = SimpleNamespace(speculative_config=spec, parallel_config=parallel)
        self.speculator = kind(config, self.states, tokenizer)

    @property
    def history(self):
        return store_of(self.speculator.proposer.speculator.history).index.tokens.tolist()

    def add(self, name, prompt, output=(), budget=60, salt=None):
        slot = max(set(range(SLOTS)) - self.states.index_to_req_id.keys())
        self.states.req_id_to_index[name], self.states.index_to_req_id[slot] = slot, name
        self.states.total_len.gpu[slot] = 0
        self._append(slot, tokens := [*prompt, *output])
        params = SimpleNamespace(max_tokens=budget, eos_token_id=EOS, stop_token_ids=[3])
        data = {"prefill_token_ids": tokens, "prompt_len": len(prompt), "sampling_params": params}
        sent = NewRequestData.from_request(
            SimpleNamespace(request_id=name, cache_salt=salt), **data
        )
        self.speculator.add_request(slot, pickle.loads(pickle.dumps(sent)))

    def step(self, emitted, **options):
        slots = [self.states.req_id_to_index[name] for name in emitted]
        for slot, tokens in zip(slots, emitted.values(), strict=True):
            self._append(slot, tokens)
        batch = SimpleNamespace(num_reqs=len(slots), idx_mapping=torch.tensor(slots))
        counts = torch.tensor([len(tokens) for tokens in emitted.values()], dtype=torch.int32)
        drafts = self.speculator.propose(batch, None, None, None, None, counts, **options)
        assert drafts.shape == (len(slots), WIDTH) and drafts.dtype == torch.int64
        assert 0 <= drafts.min() <= drafts.max() < VOCAB
        return dict(zip(emitted, drafts.tolist(), strict=True))

    def free(self, name):
        del self.states.index_to_req_id[self.states.req_id_to_index.pop(name)]

    def finish(self, name):
        self.speculator.on_requests_finished({name})
        self.free(name)

    def decode(self, prompt, output, salt=None, name="one"):
        """The number of steps."""
        self.add(name, prompt, budget=len(output), salt=salt)
        done, steps, draft = 0, 0, []
        while done < len(output):
            count = 1
            while done + count < len(output) and draft[:count] == output[done : done + count]:
                count += 1
            draft = self.step({name: output[done : done + count]})[name]
            done, steps = done + count, steps + 1
        self.finish(name)
        return steps

    def _append(self, slot, tokens):
        start = int(self.states.total_len.gpu[slot])
        self.states.all_token_ids.gpu[slot, start : start + len(tokens)] = torch.tensor(tokens)
        self.states.total_len.gpu[slot] += len(tokens)


@pytest.fixture(params=[CacheOnly, Hybrid])
def kind(request):
    return request.param


def test_each_row_gets_its_chain_with_confidences_and_filler_gets_none():
    runner = Runner()
    for name, prompt in {"copy": COPYING, "new": OTHER, "prefilling": COPYING}.items():
        runner.add(name, prompt)
    drafts = runner.step({"new": [9], "prefilling": [], "copy": [130]})
    assert (drafts["copy"], drafts["new"]) == ([131, 132, 133, 134], [9] * WIDTH)
    confidences = runner.speculator.draft_token_confidence_probs
    assert not confidences[:2].any() and ((confidences[2] > 0.5) & (confidences[2] < 1)).all()
    assert runner.step({"copy": [131, 132, 133, 134, 135]})["copy"] == [136, 137, 138, 139]
    assert runner.step({"prefilling": [130]})["prefilling"] == [131, 132, 133, 134]


def test_the_rule_chooses_for_each_request():
    runner = Runner(Hybrid)
    runner.add("copy", COPYING)
    runner.add("weak", WAVERING)
    drafts = runner.step({"weak": [210], "copy": [130]})
    assert drafts == {"weak": [GUESS] * WIDTH, "copy": [131, 132, 133, 134]}
    weak, copy = runner.speculator.draft_token_confidence_probs[:2]
    assert (weak == 0.25).all() and (copy > 0.5).all()
    runner.speculator.observe_verification(*torch.tensor([[2, 1], [4, 2], [1, 3]]))
    assert runner.speculator.graded == ([0, 2], [0, 3])


@pytest.mark.parametrize(("threshold", "cached"), [(0, [True, True]), (1000, [False, False])])
def test_the_threshold_moves_the_choice(threshold, cached):
    runner = Runner(Hybrid, threshold=threshold)
    runner.add("weak", WAVERING)
    runner.add("copy", COPYING)
    drafts = runner.step({"weak": [210], "copy": [130]})
    assert [GUESS not in draft for draft in drafts.values()] == cached


@pytest.mark.parametrize(("ranks", "asked"), [(1, [0, WIDTH]), (2, [WIDTH, WIDTH])])
def test_the_drafter_only_reads_while_no_request_needs_it(ranks, asked):
    runner = Runner(Hybrid, ranks)
    runner.add("copy", COPYING)
    runner.add("prefilling", OTHER)
    assert runner.step({"copy": [130], "prefilling": []})["copy"] == [131, 132, 133, 134]
    assert runner.step({"copy": [9]})["copy"] == [GUESS] * WIDTH
    assert runner.speculator.asked == asked


def test_steps_with_fewer_drafts_or_none_keep_the_text(kind):
    runner = Runner(kind)
    runner.add("copy", COPYING)
    runner.add("new", OTHER)
    runner.step({"copy": []}, dummy_run=True)
    assert 131 not in runner.step({"copy": [130]}, num_speculative_tokens=0)["copy"]
    assert runner.step({"copy": [131], "new": [9]}, num_speculative_tokens=1)["copy"][0] == 132


def test_a_repeated_request_takes_fewer_steps(kind):
    runner = Runner(kind)
    assert runner.decode([5, 6], TEXT) == len(TEXT)
    assert runner.decode([5, 6], TEXT) < len(TEXT) * 0.7
    forgetful = Runner(kind, history=False)
    assert [forgetful.decode([5, 6], TEXT) for _ in range(2)] == [len(TEXT)] * 2


def test_a_request_may_fill_its_slot(kind):
    assert Runner(kind).decode(COPYING, TEXT[30:]) < 15


@pytest.mark.parametrize(
    ("last", "budget", "kept"),
    [([8, EOS, 9], 9, [8, EOS]), ([3, 9], 9, [3]), ([8, 9, 10], 2, [8]), ([8], 9, [8])],
)
def test_the_history_gets_the_output_and_no_more(kind, last, budget, kept):
    runner = Runner(kind)
    runner.add("one", TEXT, budget=budget)
    runner.step({"one": [7]})
    runner.step({"one": last})
    runner.finish("one")
    assert runner.history == [7, *kept, END]


@pytest.mark.parametrize("end", ["finished", "preempted", "preempted and aborted", "replaced"])
def test_a_request_leaves_no_state(kind, end):
    runner = Runner(kind)
    runner.add("gone", COPYING)
    runner.add("stays", OTHER)
    runner.step({"gone": [130], "stays": [9]})
    request = weakref.ref(runner.speculator.proposer.rows[SLOTS - 1].request)
    runner.finish("gone") if end == "finished" else runner.free("gone")
    if end == "preempted and aborted":
        runner.speculator.on_requests_finished({"gone"})
    if end == "replaced":
        runner.add("next", [5, 6])
        assert 132 not in runner.step({"next": [131]})["next"]
    runner.step({"stays": [10]})
    gc.collect()
    assert request() is None
    assert runner.history == ([130, END] if end == "finished" else [])


def test_the_last_request_is_released_without_another_step(kind):
    runner = Runner(kind)
    runner.add("last", COPYING)
    runner.step({"last": [130]})
    request = weakref.ref(runner.speculator.proposer.rows[SLOTS - 1].request)
    runner.finish("last")
    gc.collect()
    assert request() is None


def test_a_resumed_request_joins_the_history_once(kind):
    runner = Runner(kind)
    runner.add("one", COPYING)
    runner.step({"one": [130]})
    runner.free("one")
    runner.add("one", COPYING, [130])
    assert runner.step({"one": [131]})["one"] == [132, 133, 134, 135]
    runner.finish("one")
    assert runner.history == [130, 131, END]


def test_a_saved_history_outlives_the_warm_up_and_is_only_read(kind, tmp_path):
    history, path = History(), tmp_path / "history.safetensors"
    history.warm([[*TEXT[:40], VOCAB, *TEXT[40:]]], tiny.tokenizer())
    history.save(path)
    saved = path.read_bytes()
    runner = Runner(kind, history=str(path), tokenizer=tiny.tokenizer())
    runner.decode([5], OTHER)
    runner.speculator.reset_state()
    assert OTHER[0] not in runner.history
    assert runner.decode([5], TEXT) < len(TEXT) * 0.8  # and no draft held the unknown token
    assert path.read_bytes() == saved
    with pytest.raises(ValueError, match="another tokenizer"):
        Runner(kind, history=str(path), tokenizer=tiny.tokenizer(list("abc")))


def test_a_predictor_comes_from_its_folder(tmp_path):
    PayoffPredictor.default().save_pretrained(tmp_path)
    assert Options(predictor=str(tmp_path)).load().predictor is not PayoffPredictor.default()
    (tmp_path / "model.safetensors").write_bytes(b"")
    with pytest.raises(ValueError, match="Cannot load a `predictor`"):
        Runner(predictor=str(tmp_path))


@pytest.mark.parametrize(
    ("options", "has_drafter", "message"),
    [
        ({"treshold": 3}, True, "Choose from predictor, history, threshold"),
        ({"threshold": 3}, False, "Name an EAGLE-3 head or a draft model"),
        ({"threshold": -1}, True, "`threshold` must be a number"),
        ({"threshold": "6"}, True, "`threshold` must be a number"),
        ({"history": 5}, False, "`history` must be the path"),
        ({"history": "missing.safetensors"}, False, "missing.safetensors"),
        ({"predictor": True}, False, "`predictor` must be a Hub id or a folder"),
    ],
)
def test_bad_options(options, has_drafter, message):
    with pytest.raises((OSError, TypeError, ValueError), match=message):
        Options.of(options, has_drafter).load()


def test_a_large_batch_drafts_for_few_requests_and_finds_those_that_copy(monkeypatch):
    monkeypatch.setattr(proposer, "MAX_DRAFTED_ROWS", 6)
    cache, copying = proposer.Proposer(Options(), WIDTH, 40, 10_000), {17, 38}
    for slot in range(40):
        cache.add(slot, list(range(100, 160)), 60, 99)
    for step in range(12):
        cache.observe(
            {s: [100 + step if s in copying else 1000 + 50 * s + step] for s in range(40)}
        )
        chains = cache.propose(range(40))
        assert len(chains) == 6
    assert {slot for slot, chain in chains.items() if chain.tokens[0] == 112} == copying


def test_an_answer_is_drafted_only_for_requests_of_the_same_salt():
    runner = Runner()
    steps = [runner.decode([5], TEXT, salt) for salt in ("a", "b", None, "a", "b", None)]
    assert steps[:3] == [len(TEXT)] * 3 and max(steps[3:]) < len(TEXT) / 3


def test_requests_share_nothing_if_their_salts_do_not_come_through(monkeypatch):
    monkeypatch.setattr(NewRequestData, "from_request", NewRequestData.from_request.__wrapped__)
    runner = Runner()
    assert [runner.decode([5], TEXT, "a", name) for name in ("one", "two")] == [len(TEXT)] * 2
    assert runner.history == []
