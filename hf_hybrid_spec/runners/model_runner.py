"""A model as the engine and the drafters run it, whichever backend was chosen."""

from collections.abc import Generator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from hf_hybrid_spec.backends.contract import Backend, HandBack, Unrolling
from hf_hybrid_spec.engine.runner import Forward
from hf_hybrid_spec.engine.transfer import rows_of
from hf_hybrid_spec.machine.memory import give_back, is_out_of_memory, make_room
from hf_hybrid_spec.policy.draft import Draft, Id
from hf_hybrid_spec.prefixes.cache import PrefixCache
from hf_hybrid_spec.runners.prefill import prefill_chunks, prefill_rows
from hf_hybrid_spec.runners.reuse import PrefixReuse
from hf_hybrid_spec.target.model import Prefilled


@dataclass
class _Text:
    """What the runner has run of one row."""

    prompt: list[int]
    after: list[int] = field(default_factory=list)
    is_released: bool = False  # such a row is remembered only for the hand-back


class ModelRunner:
    """Wraps a backend's runner, and knows it only by the contract.

    It starts prefills from known prefixes, keeps passes within the model's limits, makes room when
    memory runs out, and hands back the call's cache.
    """

    def __init__(self, backend: Backend, prefixes: PrefixCache | None = None) -> None:
        self._backend, self._use, self._model = backend, backend.use, backend.use.model
        self._runner = backend.new_runner()
        self._reuse = None if prefixes is None else PrefixReuse.if_sound(prefixes, backend)
        self._texts: dict[Id, _Text] = {}
        self._in_chunks: set[Id] = set()  # the rows whose prefill is under way
        self._feeds: dict[Id, Draft] = {}  # of the last pass over drafts
        self.last: Forward | None = None  # its result
        self._has_restarted = False  # whether that pass ran the whole text again
        self._given: Prefilled | None = None  # the call's cache, if it may have to be handed back
        self._hand_back: HandBack | None = None

    @property
    def lockstep(self) -> bool:
        return self._runner.lockstep

    def room(self, id: Id) -> int:
        room, limits = self._runner.room(id), self._use.limits
        return room if limits is None else int(min(room, limits.room(len(self._texts[id].after))))

    def known(self, id: Id, prompt: list[int]) -> int:
        return self._reuse.known(id, prompt) if self._reuse else 0

    def reused(self, id: Id) -> int:
        """How many tokens of a row's prompt came from the prefix cache."""
        return self._reuse.reused(id) if self._reuse else 0

    def prefill(self, prompts: dict[Id, list[int]]) -> Forward:
        backend, use, model = self._backend, self._use, self._model
        make_room(model.device, backend.bytes_needed(prompts))
        can_repeat = use.is_text and not (self._texts or self._in_chunks)
        reused_before, forward = model.reused, None
        try:
            forward = prefill_rows(backend, self._runner, self._reuse, prompts)
        except Exception as error:
            if not (_frees_memory_after(error) and can_repeat):
                raise
        if forward is None:  # out here, the error no longer holds the failed pass's memory
            model.reused = reused_before
            self._start_afresh(list(prompts))
            forward = prefill_rows(backend, self._runner, None, prompts)
        if not (backend.prefills_itself or backend.runs_models_forward):
            self._reuse = None  # the runner's keys would not fit those of the model's own prefill
        self._texts |= {id: _Text(prompt) for id, prompt in prompts.items()}
        if use.prompts is not None and (use.wants_cache or use.needs.may_change):
            inputs = use.prompts.inputs
            cache, mask = inputs[model.cache_keyword], inputs.get(model.names.mask)
            self._given = Prefilled(list(prompts), cache, mask, [])
            self._hand_back = self._runner.hand_back(self._given)
        return forward

    def prefill_in_chunks(
        self, id: Id, prompt: list[int], size: int
    ) -> Generator[Forward | None, None, None]:
        make_room(self._model.device, self._backend.bytes_needed({id: prompt}))
        self._in_chunks.add(id)
        try:
            forward = yield from prefill_chunks(self._runner, self._reuse, id, prompt, size)
        finally:
            self._in_chunks.remove(id)
        self._texts[id] = _Text(prompt)
        yield forward

    def forward(self, feeds: dict[Id, Draft], skip: int = 0) -> Forward:
        self.last = None  # frees the last logits before the next are made
        if (limits := self._use.limits) is not None:
            count = len(self._texts[next(iter(feeds))].after)
            self._has_restarted = count == limits.restart
            if count >= limits.first:
                self._reuse = None  # later keys are not those that a prefill would give
        forward = None
        try:
            if self._has_restarted:
                forward = self._restart(feeds)
            else:
                forward = self._runner.forward(feeds, skip)
        except Exception as error:
            # A pass over the model's own cache, or one that has dropped the rows, is not repeated.
            can_repeat = not (self.lockstep or self._has_restarted)
            if not (_frees_memory_after(error) and can_repeat):
                raise
        if forward is None:
            forward = self._runner.forward(feeds, skip)
        self._feeds, self.last = feeds, forward
        return forward

    def unroll(self, texts: dict[Id, list[int]], plan: Unrolling) -> tuple[list[Tensor], bool]:
        """As `Runner.unroll`, for a draft model."""
        result = self._runner.unroll(texts, plan)
        for id, text in texts.items():
            self._texts[id].after += text
        return result

    def commit(self, paths: dict[Id, list[int]]) -> None:
        if not self._has_restarted:
            self._runner.commit(paths)
        hidden = {} if self.last is None else self.last.hidden
        for id, path in paths.items():
            self._texts[id].after += [self._feeds[id].tokens[node] for node in path]
            if self._reuse is not None and id in hidden:
                self._reuse.follow(id, rows_of(hidden[id], path))

    def release(self, id: Id) -> None:
        text = self._texts.get(id)
        if text is not None and not text.is_released:
            self._keep_prefix(id)
            if self._hand_back is None:
                del self._texts[id]
            else:
                self._hand_back.set_aside(id)
                text.is_released = True
            self._runner.release(id)
        if self._reuse is not None:
            self._reuse.release(id)

    def disown_unfinished(self) -> None:
        """Keep nothing of the long prompts that are still under way, as after a failure.

        Python closes their paused prefills at some later time, and perhaps in another thread.
        """
        for id in self._in_chunks:
            self.release(id)

    def close(self, outputs: list[list[int]] | None = None) -> None:
        """Hand back the cache, if the caller wants it. A call that failed has no `outputs`."""
        if self._use.wants_cache:
            self.hand_back(outputs)
        self._hand_back = None

    def hand_back(self, outputs: list[list[int]] | None) -> None:
        """Leave the call's cache as plain decoding would have after `outputs`. No pass follows."""
        hand_back, self._hand_back = self._hand_back, None
        if hand_back is None:
            return
        fed = [text.after for text in self._texts.values()]
        if outputs is None:
            shortest = min(map(len, fed))
            wanted = [tokens[:shortest] for tokens in fed]
        else:
            wanted = [tokens[:-1] for tokens in outputs]
            for id, text in self._texts.items():
                if not text.is_released:
                    self._keep_prefix(id)
        self._texts = {}
        hand_back.finish(fed, wanted)

    def _keep_prefix(self, id: Id) -> None:
        """Rows in lockstep have no snapshots, so only their prompts are kept, by the prefill.

        In training, no later call could use the rest.
        """
        if self._reuse is not None and not (self.lockstep or self._use.is_training):
            text = self._texts[id]
            self._reuse.write(id, text.prompt + text.after, self._runner.snapshot)

    def _start_afresh(self, rows: list[Id]) -> None:
        """Drop what a first prefill that failed has left behind. Its rows will keep no prefix."""
        model, prompts = self._model, self._use.prompts
        self._runner = self._backend.new_runner()
        if self._reuse is not None:
            for id in rows:
                self._reuse.release(id)
        if prompts is not None:
            prompts.inputs[model.cache_keyword].layers = model.new_cache().layers

    def _restart(self, feeds: dict[Id, Draft]) -> Forward:
        """Run the whole text again on a new cache, as plain decoding does at this length."""
        model, prompts, rows = self._model, self._use.prompts, list(self._texts)
        assert prompts is not None
        new_ids = prompts.ids.new_tensor([self._texts[id].after + feeds[id].tokens for id in rows])
        ids = torch.cat([prompts.ids, new_ids], 1)
        mask = torch.cat([prompts.mask.to(new_ids), torch.ones_like(new_ids)], 1)
        make_room(model.device, model.bytes_needed(dict(zip(rows, ids.tolist(), strict=True)), 0))
        whole = replace(prompts, ids=ids, inputs=model.inputs(mask, model.new_cache()))
        forward, prefilled = model.prefill_prepared(rows, whole)
        prompts.inputs[model.cache_keyword] = prefilled.cache
        if self._given is not None:
            self._given.cache = prefilled.cache
        for id in rows:
            self._runner.release(id)
        self._runner.adopt(prefilled)
        return replace(forward, hidden={id: states[-1:] for id, states in forward.hidden.items()})


def _frees_memory_after(error: Exception) -> bool:
    """If `error` is a lack of memory, empty our caches. Returns whether that freed any."""
    return is_out_of_memory(error) and give_back()
