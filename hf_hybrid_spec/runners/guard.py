"""The runner that the engine and the drafters use. It guards the one that the plan chose.

It starts prefills from known prefixes, keeps passes within the model's limits, makes room when
memory runs out, and hands back the call's cache.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch

from hf_hybrid_spec.backends.cpu.runner import FusedRunner
from hf_hybrid_spec.backends.eager.chain import ChainRunner
from hf_hybrid_spec.backends.plan import Plan
from hf_hybrid_spec.backends.ragged import in_sequence
from hf_hybrid_spec.engine.runner import Forward
from hf_hybrid_spec.engine.transfer import rows_of
from hf_hybrid_spec.machine.memory import give_back, is_out_of_memory, make_room
from hf_hybrid_spec.policy.draft import Draft, Id
from hf_hybrid_spec.prefixes.cache import PrefixCache
from hf_hybrid_spec.runners.prepared import prefill_prepared
from hf_hybrid_spec.runners.reuse import PrefixReuse
from hf_hybrid_spec.target.caches import KV, reach_of
from hf_hybrid_spec.target.changes import ChangeWatch
from hf_hybrid_spec.target.model import Prefilled


class ModelRunner:
    def __init__(self, plan: Plan, prefixes: PrefixCache | None = None, pads: bool = True) -> None:
        """With `pads`, prompts of different lengths may share a padded prefill."""
        self._plan, self._model, self._pads = plan, plan.model, pads
        self._inner = plan.new_runner(pads)
        self._limits, self._restarted = plan.limits, False
        self._reuse: PrefixReuse | None = None
        if prefixes is not None and (obstacle := plan.obstacle_to_reuse()):
            plan.advice.append(f"No earlier prompt's keys and values were reused: {obstacle}.")
        elif prefixes is not None:
            self._reuse = PrefixReuse(prefixes, plan, self._inner.name)
        self._prompts: dict[Id, list[int]] = {}
        self._tokens: dict[Id, list[int]] = {}  # what each row has run after its prompt
        self._feeds: dict[Id, Draft] = {}
        self.last: Forward | None = None  # of the last pass over drafts
        self._given: Prefilled | None = None  # the call's cache, if it may have to be handed back
        self._origins: dict[Id, KV] = {}  # for that cache: checkpoints at the prompts' ends
        self._parked: dict[Id, KV] = {}  # for that cache: the rows that have been released
        self._wants_cache = bool(
            plan.prompts and plan.prompts.wants_cache(plan.model.cache_keyword)
        )
        # A window or a recurrent state takes tokens back by running earlier ones again.
        self._reruns = reach_of(plan.model.new_cache()) <= plan.columns
        self.changes: ChangeWatch | None = None
        if plan.needs.may_change:
            self.changes = ChangeWatch(plan.model.module, plan.structure.code, self._reruns)

    @property
    def name(self) -> str:
        return self._inner.name

    @property
    def lockstep(self) -> bool:
        return self._inner.lockstep

    @property
    def fused(self) -> FusedRunner | None:
        """The fused decoder's runner, if that is the one which the plan chose."""
        return self._inner if isinstance(self._inner, FusedRunner) else None

    def room(self, id: Id) -> int:
        room = self._inner.room(id)
        return int(min(room, self._limits.room(len(self._tokens[id])))) if self._limits else room

    def prefill(self, prompts: dict[Id, list[int]]) -> Forward:
        plan, model, given = self._plan, self._model, self._plan.prompts
        make_room(model.device, model.bytes_needed(prompts, plan.needs.budget))
        can_repeat, reused = not self._prompts and plan.is_text, model.reused
        forward = None
        try:
            forward = self._prefill(prompts)
        except Exception as error:
            if not (is_out_of_memory(error) and give_back() and can_repeat):
                raise
        if forward is None:  # out here, the error no longer holds the failed pass's memory
            self._inner, self._reuse, model.reused = plan.new_runner(self._pads), None, reused
            if given is not None:
                given.inputs[model.cache_keyword].layers = model.new_cache().layers
            forward = self._prefill(prompts)
        self._prompts |= prompts
        self._tokens |= {id: [] for id in prompts}
        if given is not None and (self._wants_cache or plan.needs.may_change):
            cache, mask = given.inputs[model.cache_keyword], given.inputs.get(model.names.mask)
            self._given = Prefilled(list(prompts), cache, mask, [])
            if self.fused is not None and self._reruns:
                self._origins = {id: self.fused.export(id).checkpoint() for id in prompts}
        if self.changes is not None:
            self.changes.settle()
        return forward

    def prefill_in_chunks(self, id: Id, prompt: list[int], size: int) -> Iterator[Forward | None]:
        """Where running rows would go along as padding, the row grows in a runner of its own."""
        model, side = self._model, self.fused or self._plan.new_runner(eager=True)
        make_room(model.device, model.bytes_needed({id: prompt}, self._plan.needs.budget))
        assert not (isinstance(side, ChainRunner) or isinstance(self._inner, ChainRunner))
        reuse = self._reuse if self._reuse and self._reuse.begin({id: prompt}) else None
        ends = *range(size, len(prompt), size), len(prompt)
        pieces, passes = (side.prefill({id: prompt[:end]}) for end in ends), list[Forward]()
        steps = reuse.resume(side, {id: prompt}, size=size) if reuse else pieces
        while not passes or side.export(id).length < len(prompt):
            try:
                yield from [None] * bool(passes)
            except GeneratorExit:  # the row was cancelled
                side.release(id)
                raise
            passes.append(next(steps))
        forward = passes[-1] if reuse else in_sequence(passes)
        if side is not self._inner:
            self._inner.load({id: side.export(id)})
        self._prompts[id], self._tokens[id] = prompt, []
        yield forward

    def known(self, id: Id, prompt: list[int]) -> int:
        return self._reuse.known(id, prompt) if self._reuse else 0

    def reused(self, id: Id) -> int:
        """How many tokens of a row's prompt came from the prefix cache."""
        return self._reuse.reused(id) if self._reuse else 0

    def forward(self, feeds: dict[Id, Draft], skip: int = 0) -> Forward:
        self.last = None  # frees the last logits before the next are made
        count = len(self._tokens[next(iter(feeds))]) if self._limits else 0
        if self._limits and count >= self._limits.first:
            self._reuse = None  # later keys are not those that a prefill would give
        self._restarted = self._limits is not None and count == self._limits.restart
        run = self._restart if self._restarted else self._inner.forward
        try:
            self.last = run(feeds, skip)
        except Exception as error:  # a pass over the model's own cache cannot be repeated
            if not (is_out_of_memory(error) and give_back()) or self._inner.lockstep:
                raise
        forward = self.last = self.last or run(feeds, skip)
        self._feeds = feeds
        if self.changes is not None:
            self.changes.settle()
        return forward

    def commit(self, paths: dict[Id, list[int]]) -> None:
        if not self._restarted:
            self._inner.commit(paths)
        for id, path in paths.items():
            self._tokens[id] += [self._feeds[id].tokens[node] for node in path]
            if self._reuse is not None and self.last is not None and id in self.last.hidden:
                self._reuse.follow(id, rows_of(self.last.hidden[id], path))

    def release(self, id: Id) -> None:
        if id in self._tokens and id not in self._parked:
            self._keep_prefix(id)
            if self._given is None:
                del self._prompts[id], self._tokens[id]
            elif not isinstance(self._inner, ChainRunner):  # its rows stay in the call's cache
                kv = self._parked[id] = self._inner.export(id)
                kv.tensors = [tensor.clone() for tensor in kv.tensors]
            self._inner.release(id)
        if self._reuse is not None:
            self._reuse.release(id)

    def close(self, outputs: list[list[int]] | None = None) -> None:
        """Hand back the cache, if the caller wants it. Without `outputs`, the call has failed."""
        if self._wants_cache:
            self.hand_back(outputs)
        self._given = None

    def hand_back(self, outputs: list[list[int]] | None) -> None:
        """Leave the call's cache as plain decoding would have after `outputs`. No pass follows."""
        given, self._given = self._given, None
        if given is None:
            return
        fed = [self._tokens[id] for id in given.rows]
        if outputs is None:
            wanted = [tokens[: min(map(len, fed))] for tokens in fed]
        else:
            wanted = [tokens[:-1] for tokens in outputs]
            for id in given.rows:
                if id not in self._parked:
                    self._keep_prefix(id)
        self._tokens = {}
        if self._parked and not isinstance(self._inner, ChainRunner):
            self._inner.load(self._parked)
        self._inner.restore(given, fed, wanted, self._model.dtype, self._origins)

    def _keep_prefix(self, id: Id) -> None:
        """Chains share one padded cache, so of their rows only the prompts are kept."""
        if self._reuse is not None and not isinstance(self._inner, ChainRunner):
            self._reuse.write(id, self._prompts[id] + self._tokens[id], self._inner.export)

    def _prefill(self, prompts: dict[Id, list[int]]) -> Forward:
        plan, inner = self._plan, self._inner
        # Rows in lockstep share one padded cache, so only a row on its own can resume a prefix.
        is_alone = len(prompts) == 1 and not (plan.prompts and plan.prompts.is_padded)
        is_ours = plan.is_text and not (isinstance(inner, ChainRunner) or plan.prefers_own_prefill)
        reuse = self._reuse if is_alone or is_ours else None
        reuse = reuse if reuse and reuse.begin(prompts) else None
        if is_ours and not isinstance(inner, ChainRunner):
            return reuse.prefill(inner, prompts) if reuse else inner.prefill(prompts)
        given = plan.prompts or self._model.prepare(prompts)
        if reuse is None:
            forward, prefilled = self._model.prefill_prepared(list(prompts), given)
        else:
            forward, prefilled = prefill_prepared(plan, reuse, *next(iter(prompts.items())), given)
        if plan.decoder is not None:
            self._reuse = None  # its keys would not fit those of the model's own prefill
        inner.adopt(prefilled)
        return forward

    def _restart(self, feeds: dict[Id, Draft], skip: int) -> Forward:
        """Run the whole text again, on a new cache."""
        model, given, rows = self._model, self._plan.prompts, list(self._tokens)
        assert given is not None
        new = given.ids.new_tensor([self._tokens[id] + feeds[id].tokens for id in rows])
        mask = torch.cat([given.mask.to(new), torch.ones_like(new)], 1)
        ids, inputs = torch.cat([given.ids, new], 1), model.inputs(mask, model.new_cache())
        self._inner = self._plan.new_runner(self._pads)
        forward, prefilled = model.prefill_prepared(rows, replace(given, ids=ids, inputs=inputs))
        given.inputs[model.cache_keyword] = prefilled.cache
        if self._given is not None:
            self._given.cache = prefilled.cache
        self._inner.adopt(prefilled)
        return replace(forward, hidden={id: own[-1:] for id, own in forward.hidden.items()})
