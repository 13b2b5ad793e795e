"""What rules out trees, or the reuse of prefixes, whichever backend runs.

Each function gives the reason in words for the user, or None if there is none.
"""

from hf_hybrid_spec.backends.use import ModelUse
from hf_hybrid_spec.backends.windows import layer_windows, uniform_columns
from hf_hybrid_spec.target.caches import has_own_layers
from hf_hybrid_spec.target.prompts import Prompts, placeholders
from hf_hybrid_spec.target.trainers import random_setting


def obstacle_to_trees(use: ModelUse) -> str | None:
    """Why the model must keep its own cache and masks, if that is known without a probe."""
    model, code = use.model, use.structure.code
    if use.needs.is_target and code.any_foreign:
        return f"{code.any_foreign} is not stock code; take it out to get every short cut"
    if use.needs.reads_outputs:
        return "the candidate generator reads the model's own outputs"
    if model.is_conditioned:
        return "every pass attends to an encoder's output"
    if model.extra.has_media and model.numbers_by_column:
        return "the model counts its positions by what it saw in the media"
    scales_batch = use.columns > uniform_columns(model.config) - 1
    if use.is_batch and (model.numbers_by_column or scales_batch):
        return "the model counts padding as text; pass one row at a time"
    return None if use.prompts is None else _obstacle_in_prompts(use, use.prompts)


def _obstacle_in_prompts(use: ModelUse, prompts: Prompts) -> str | None:
    model, limits = use.model, use.limits
    if min(use.columns, model.position_limit) > use.max_columns:
        return f"remote code is probed up to {use.max_columns} tokens; lower `max_new_tokens`"
    if prompts.has_holes:
        windows = layer_windows(model)
        if not windows or any(windows):
            return "a sliding window counts the padding inside a row; pad on the left only"
    # Scaling goes by the longest row, and top-k's ties by the cache's columns.
    if limits is not None and (len(prompts.ids) > 1 or limits.is_top_k):
        return f"{limits.reason}; lower `max_new_tokens`"
    if model.extra.has_media and "inputs_embeds" not in model.extra.prompt:
        marks = placeholders(model.module.config)
        if marks.isdisjoint(prompts.ids.flatten().tolist()):
            return "only the model knows which columns its media take"
    return None


def obstacle_to_reuse(use: ModelUse) -> str | None:
    """Why keys and values may depend on more than the text, the weights and the structure."""
    model, structure = use.model, use.structure
    if structure.code.any_foreign:
        return f"{structure.code.any_foreign} is not stock code, and may depend on anything"
    if structure.unreadable:
        return f"the value of `{structure.unreadable}` cannot be read; make it a number or tensor"
    if setting := random_setting(model.module, structure.code.names):
        return f"`{setting}` is random in training mode; set it to 0, or call eval()"
    if model.is_conditioned or has_own_layers(model.new_cache()):
        return "this architecture keeps more than keys and values"
    if use.limits is not None and use.limits.first < 0:  # the prompt is already past one
        return use.limits.reason
    if use.owes_whole_text or not (use.is_text or use.media_key):
        return "the call brings a cache, positions, padding or media of its own"
    return None
