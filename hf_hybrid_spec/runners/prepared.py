"""Transformers' own prefill of one prompt, on the cache that it was given, from a known prefix."""

from hf_hybrid_spec.backends.plan import Plan
from hf_hybrid_spec.engine.runner import Forward
from hf_hybrid_spec.policy.draft import Id
from hf_hybrid_spec.runners.reuse import PrefixReuse
from hf_hybrid_spec.target.caches import KV, export_row, load_row
from hf_hybrid_spec.target.model import Prefilled
from hf_hybrid_spec.target.prompts import Prompts


def prefill_prepared(
    plan: Plan, reuse: PrefixReuse, id: Id, prompt: list[int], given: Prompts
) -> tuple[Forward, Prefilled]:
    """It pauses at each checkpoint. Only the piece that holds the media is given them."""
    model, media, start = plan.model, plan.media_key, 0

    def export(_: Id) -> KV:
        return export_row(given.inputs[model.cache_keyword], start)

    if kv := reuse.read(id, prompt):
        load_row(given.inputs[model.cache_keyword], kv, model.dtype if plan.decoder else None)
        start = kv.length
    for end in *reuse.checkpoints(id), len(prompt):
        has_media = media is not None and start <= media.start < end
        piece = given.cut(0, end, model.extra, has_media) if end - start < len(prompt) else given
        forward, prefilled = model.prefill_prepared([id], piece)
        given.inputs[model.cache_keyword], start = prefilled.cache, end
        if not reuse.confirms(export, [id], [id]):  # it has dropped all that it could read
            prefilled.cache.layers = model.new_cache().layers
            return prefill_prepared(plan, reuse, id, prompt, given)
        reuse.keep(id, prompt[:end], export, forward, is_last=end == len(prompt))
    return forward, prefilled
