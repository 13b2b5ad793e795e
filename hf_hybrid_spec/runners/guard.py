"""The runner that the engine and the drafters use. It guards the one that the plan chose.

It starts prefills from known prefixes, keeps passes within the model's limits, stops drafts once a
hook has acted, and makes room when memory runs out.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch

from hf_hybrid_spec.engine.runner import Forward
from hf_hybrid_spec.engine.transfer import rows_of
from hf_hybrid_spec.policy.draft import Draft, Id
from hf_hybrid_spec.prefixes.cache import PrefixCache
from hf_hybrid_spec.prefixes.memory import give_back, is_out_of_memory, make_room
from hf_hybrid_spec.runners.chain import ChainRunner
from hf_hybrid_spec.runners.fused import FusedRunner
from hf_hybrid_spec.runners.plan import Plan
from hf_hybrid_spec.runners.prepared import prefill_prepared
from hf_hybrid_spec.runners.ragged import RaggedRunner, in_sequence
from hf_hybrid_spec.runners.reuse import PrefixReuse
from hf_hybrid_spec.runners.row_by_row import RowByRowRunner
from hf_hybrid_spec.runners.tree import TreeRunner, layer_windows
from hf_hybrid_spec.target.caches import KV, reach_of
from hf_hybrid_spec.target.changes import ChangeWatch
from hf_hybrid_spec.target.model import Prefilled


class ModelRunner:
    """With hooks on the target, the first step is a plain one on the model's own cache.

    That shows the hooks that act only while decoding. Once one has acted, no draft is verified.
    """

    def __init__(self, plan: Plan, prefixes: PrefixCache | None = None, pads: bool = True) -> None:
        """With `pads`, prompts of different lengths may share a padded prefill."""
        self._plan, self._model, self._watch, self._pads = plan, plan.model, plan.watch, pads
        self._rehearses = plan.needs.exact and plan.watch.sees_activations
        self._inner = self._new_runner()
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
        self.changes: ChangeWatch | None = None  # set by a client that runs the user's code
        self._given: Prefilled | None = None  # the cache that the caller will see, once filled
        self._origins: dict[Id, KV] = {}  # for that cache: checkpoints at the prompts' ends
        if (prompts := plan.prompts) and prompts.wants_cache(self._model.cache_keyword):
            plan.watch.cache = prompts.inputs[self._model.cache_keyword]

    @property
    def name(self) -> str:
        return self._inner.name

    @property
    def lockstep(self) -> bool:
        return self._inner.lockstep or self._is_plain

    @property
    def fused(self) -> FusedRunner | None:
        """The fused decoder's runner, for as long as that holds the rows."""
        return self._inner if isinstance(self._inner, FusedRunner) else None

    def room(self, id: Id) -> int:
        room = 1 if self._is_plain else self._inner.room(id)
        return int(min(room, self._limits.room(len(self._tokens[id])))) if self._limits else room

    def prefill(self, prompts: dict[Id, list[int]]) -> Forward:
        plan, model, given = self._plan, self._model, self._plan.prompts
        make_room(model.device, model.bytes_needed(prompts, plan.needs.budget))
        can_repeat, reused = not self._prompts and plan.is_text, model.reused
        try:
            forward = self._prefill(prompts)
            # A hook on the ids must get all of them, once it has shown that it changes them.
            again = bool(plan.needs.exact and self._watch.reason and model.reused > reused)
        except Exception as error:
            if not (again := is_out_of_memory(error) and give_back() and can_repeat):
                raise
        if again and can_repeat:
            self._inner, self._reuse, model.reused = self._new_runner(), None, reused
            if given is not None:
                given.inputs[model.cache_keyword].layers = model.new_cache().layers
            forward = self._prefill(prompts)
        self._prompts |= prompts
        self._tokens |= {id: [] for id in prompts}
        if given is not None and self._watch.cache is not None:
            cache, mask = given.inputs[model.cache_keyword], given.inputs.get(model.names.mask)
            self._given = Prefilled(list(prompts), cache, mask, [])
            self._note_origins()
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
            with self._watch.watching():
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
        if self._is_plain and isinstance(self._inner, FusedRunner):
            self._leave_fused_decoder(self._inner)
        count = len(self._tokens[next(iter(feeds))]) if self._limits else 0
        if self._limits and count >= self._limits.first:
            self._reuse = None  # later keys are not those that a prefill would give
        self._restarted = self._limits is not None and count == self._limits.restart
        run = self._restart if self._restarted else self._inner.forward
        with self._watch.watching():
            try:
                self.last = run(feeds, skip)
            except Exception as error:  # a pass over the model's own cache cannot be repeated
                if not (is_out_of_memory(error) and give_back()) or self._inner.lockstep:
                    raise
            forward = self.last = self.last or run(feeds, skip)
        self._feeds, self._watch.compares, forward.void = feeds, False, self._is_plain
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
        if self._rehearses and self._watch.reason is None:
            self._rehearses = False
            if self._plan.trees and isinstance(self._inner, ChainRunner):
                prefilled, self._inner = self._inner.settle(), self._new_runner()
                self._inner.adopt(prefilled)
                for id in set(prefilled.rows) - self._tokens.keys():
                    self._inner.release(id)
                if self._given is not None:
                    self._note_origins()

    def release(self, id: Id) -> None:
        if self._given is None and id in self._tokens:
            self._keep_prefix(id)
            self._inner.release(id)
            del self._prompts[id], self._tokens[id]
        if self._given is None and self._reuse is not None:
            self._reuse.release(id)

    def close(self, outputs: list[list[int]] | None = None) -> None:
        """Hand back the cache, if it is wanted. Without `outputs`, the call has failed."""
        given, self._given = self._given, None
        if given is None:
            return
        fed = [self._tokens[id] for id in given.rows]
        if outputs is None:
            wanted = [tokens[: min(map(len, fed))] for tokens in fed]
        else:
            wanted = [tokens[:-1] for tokens in outputs]
            for id in given.rows:
                self._keep_prefix(id)
        self._tokens = {}
        self._inner.restore(given, fed, wanted, self._model.dtype, self._origins)

    @property
    def _is_plain(self) -> bool:
        return self._rehearses or (self._plan.needs.exact and self._watch.reason is not None)

    def _new_runner(self) -> RaggedRunner | ChainRunner:
        return ChainRunner(self._model) if self._rehearses else self._plan.new_runner(self._pads)

    def _note_origins(self) -> None:
        """The fused decoder cannot take back tokens from a window or a recurrent state."""
        if (fused := self.fused) and reach_of(self._model.new_cache()) <= self._plan.columns:
            self._origins = {id: fused.export(id).checkpoint() for id in self._tokens}

    def _keep_prefix(self, id: Id) -> None:
        """Chains share one padded cache, so of their rows only the prompts are kept."""
        if self._reuse is not None and not isinstance(self._inner, ChainRunner):
            self._reuse.write(id, self._prompts[id] + self._tokens[id], self._inner.export)

    def _leave_fused_decoder(self, fused: FusedRunner) -> None:
        """The model has changed under it, so the model's own forward takes over the rows."""
        rows, windows = {id: fused.export(id) for id in self._tokens}, layer_windows(self._model)
        for kv in rows.values():
            kv.tensors = [tensor.to(self._model.dtype) for tensor in kv.tensors]
        self._inner = TreeRunner(self._model, windows) if windows else RowByRowRunner(self._model)
        self._inner.load(rows)

    def _prefill(self, prompts: dict[Id, list[int]]) -> Forward:
        plan, inner = self._plan, self._inner
        # Rows in lockstep share one padded cache, so only a row on its own can resume a prefix.
        is_alone = len(prompts) == 1 and not (plan.prompts and plan.prompts.is_padded)
        is_ours = plan.is_text and not (isinstance(inner, ChainRunner) or plan.prefers_own_prefill)
        reuse = self._reuse if is_alone or is_ours else None
        reuse = reuse if reuse and reuse.begin(prompts) else None
        with self._watch.watching():
            if is_ours and not isinstance(inner, ChainRunner):
                return reuse.prefill(inner, prompts) if reuse else inner.prefill(prompts)
            given = plan.prompts or self._model.prepare(prompts)
            if reuse is None:
                forward, prefilled = self._model.prefill_prepared(list(prompts), given)
            else:
                forward, prefilled = prefill_prepared(
                    plan, reuse, *next(iter(prompts.items())), given
                )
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
        self._inner = self._new_runner()
        forward, prefilled = model.prefill_prepared(rows, replace(given, ids=ids, inputs=inputs))
        given.inputs[model.cache_keyword] = prefilled.cache
        if self._given is not None:
            self._given.cache = prefilled.cache
        self._inner.adopt(prefilled)
        return replace(forward, hidden={id: own[-1:] for id, own in forward.hidden.items()})
