"""Running prompts from their known prefixes: in the runner, or in the model's own forward."""

from collections.abc import Generator

from hf_hybrid_spec.backends.contract import Backend, Runner
from hf_hybrid_spec.backends.passes import in_sequence, joined
from hf_hybrid_spec.engine.runner import Forward
from hf_hybrid_spec.policy.draft import Id
from hf_hybrid_spec.runners.reuse import PrefixReuse
from hf_hybrid_spec.target.caches import export_row, load_row
from hf_hybrid_spec.target.kv import KV
from hf_hybrid_spec.target.model import Prefilled
from hf_hybrid_spec.target.prompts import Prompts

_ROUNDS = 3  # the most prefills, one after another, that rows with shared prefixes are split into


def prefill_rows(
    backend: Backend, runner: Runner, reuse: PrefixReuse | None, prompts: dict[Id, list[int]]
) -> Forward:
    """Add rows to `runner`. Of rows that share much, one goes first, and the others resume it."""
    if not backend.prefills_itself:
        forward, prefilled = _prefill_in_model(backend, reuse, prompts)
        runner.adopt(prefilled)
        return forward
    if reuse is None or not reuse.begin(prompts):
        return runner.prefill(prompts)
    waiting = dict(sorted(prompts.items(), key=lambda row: row[1]))
    rounds = list[Forward]()
    while waiting:
        is_last_round = len(rounds) + 1 == _ROUNDS
        branches = {id: list[int]() for id in waiting} if is_last_round else reuse.leaders(waiting)
        leaders = {id: waiting.pop(id) for id in branches}
        *_, last = _resumed_passes(runner, reuse, leaders, branches)
        rounds.append(last)
    return joined(rounds)


def prefill_chunks(
    runner: Runner, reuse: PrefixReuse | None, id: Id, prompt: list[int], size: int
) -> Generator[None, None, Forward]:
    """Add a row to `runner`. This pauses after every `size` tokens, and returns the prefill."""
    if reuse is not None and not reuse.begin({id: prompt}):
        reuse = None
    with runner.aside(id) as side:
        if reuse is None:
            ends = *range(size, len(prompt), size), len(prompt)
            chunks = (side.prefill({id: prompt[:end]}) for end in ends)
        else:
            chunks = _resumed_passes(side, reuse, {id: prompt}, {id: []}, size)
        passes = [next(chunks)]
        while (length := side.snapshot(id).length) < len(prompt):
            try:
                yield
            except GeneratorExit:  # the row was cancelled, and its client may well try again
                if reuse is not None:
                    reuse.write(id, prompt[:length], side.snapshot)
                side.release(id)
                raise
            passes.append(next(chunks))
    # `reuse` has already joined the hidden states.
    return in_sequence(passes) if reuse is None else passes[-1]


def _resumed_passes(
    runner: Runner,
    reuse: PrefixReuse,
    prompts: dict[Id, list[int]],
    branches: dict[Id, list[int]],
    size: int | None = None,
) -> Generator[Forward, None, None]:
    """Run and keep what the cache does not hold, in pieces of at most `size` tokens.

    `branches` are the places where other rows leave each prompt. The last result is the prefill.
    """
    past, ends = {}, {}
    for id, prompt in prompts.items():
        start = 0
        if (prefix := reuse.read(id, prompt, branches[id])) is not None:
            past[id], start = prefix, prefix.length
        chunk_ends = range(start + size, len(prompt), size) if size else ()
        ends[id] = sorted({*chunk_ends, *reuse.checkpoints(id), len(prompt)})
    started = set[Id]()
    for left in range(max(map(len, ends.values())), 0, -1):  # all rows end together
        pieces = {id: prompts[id][: ends[id][-left]] for id in prompts if len(ends[id]) >= left}
        forward = runner.prefill(pieces, {id: past.pop(id) for id in pieces if id in past})
        started |= pieces.keys()
        if not reuse.confirms(runner.snapshot, list(pieces), list(prompts)):
            for id in started:
                runner.release(id)
            yield from _resumed_passes(runner, reuse, prompts, branches, size)
            return
        for id, piece in pieces.items():
            reuse.keep(id, piece, runner.snapshot, forward, is_last=left == 1)
        yield forward


def _prefill_in_model(
    backend: Backend, reuse: PrefixReuse | None, prompts: dict[Id, list[int]]
) -> tuple[Forward, Prefilled]:
    """Transformers' own prefill. Its rows share a padded cache, so only a lone one can resume."""
    use = backend.use
    given = use.prompts or use.model.prepare(prompts)
    if reuse is not None and len(prompts) == 1 and not given.is_padded and reuse.begin(prompts):
        ((id, prompt),) = prompts.items()
        return _resume_in_model(backend, reuse, id, prompt, given)
    return use.model.prefill_prepared(list(prompts), given)


def _resume_in_model(
    backend: Backend, reuse: PrefixReuse, id: Id, prompt: list[int], given: Prompts
) -> tuple[Forward, Prefilled]:
    """It pauses at each checkpoint. Only the piece that holds the media is given them."""
    model, media = backend.use.model, backend.use.media_key
    start = 0  # how many tokens the cache holds

    def snapshot(_: Id) -> KV:
        return export_row(given.inputs[model.cache_keyword], start)

    if (prefix := reuse.read(id, prompt)) is not None:
        assert isinstance(prefix, KV)
        dtype = None if backend.runs_models_forward else model.dtype
        load_row(given.inputs[model.cache_keyword], prefix, dtype)
        start = prefix.length
    for end in *reuse.checkpoints(id), len(prompt):
        has_media = media is not None and start <= media.start < end
        is_whole = end - start == len(prompt)
        piece = given if is_whole else given.cut(0, end, model.extra, has_media)
        forward, prefilled = model.prefill_prepared([id], piece)
        given.inputs[model.cache_keyword] = prefilled.cache
        start = end
        if not reuse.confirms(snapshot, [id], [id]):  # it has dropped all that it could read
            prefilled.cache.layers = model.new_cache().layers
            return _resume_in_model(backend, reuse, id, prompt, given)
        reuse.keep(id, prompt[:end], snapshot, forward, is_last=end == len(prompt))
    return forward, prefilled
