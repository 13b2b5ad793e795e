"""One accelerated call, from the inputs that generate() has prepared to its result."""

import dataclasses
from contextlib import ExitStack, nullcontext
from typing import Any

from torch import Tensor
from transformers.generation.utils import GenerateDecoderOnlyOutput

from hf_hybrid_spec.drafters.eagle3.attached import AttachedHead
from hf_hybrid_spec.engine.acceptance import Emitter
from hf_hybrid_spec.engine.engine import decode
from hf_hybrid_spec.engine.sampler import Chooser
from hf_hybrid_spec.engine.sequence import Transcript
from hf_hybrid_spec.engine.stats import GenerationStats
from hf_hybrid_spec.engine.verifier import Verifier
from hf_hybrid_spec.integration import fallback, options
from hf_hybrid_spec.integration.assembly import (
    Small,
    add_small_models,
    learned_about,
    open_session,
    small_models,
)
from hf_hybrid_spec.integration.external import ExternalPolicy
from hf_hybrid_spec.integration.generators import HybridCandidateGenerator, is_driven_directly
from hf_hybrid_spec.models.causal_lm import Prefilled
from hf_hybrid_spec.models.probe import NOTHING
from hf_hybrid_spec.models.profile import ProfiledModel, in_use
from hf_hybrid_spec.policy.context import Policy

_OUTPUT_FIELDS = {field.name for field in dataclasses.fields(GenerateDecoderOnlyOutput)}
_CACHE_FIELD = "cache" if "cache" in _OUTPUT_FIELDS else "past_key_values"


@dataclasses.dataclass
class Prepared:
    """What generate() hands to a decoding method."""

    ids: Tensor
    processors: Any
    criteria: Any
    config: Any
    inputs: dict[str, Any]  # the model's other inputs
    streamer: Any
    tokenizer: Any
    early_exit: int | None


class Call:
    def __init__(
        self, module: Any, generator: Any, prepared: Prepared, stats: GenerationStats
    ) -> None:
        self._generator, self._prepared, self._stats = generator, prepared, stats
        self._direct = is_driven_directly(generator)
        settings = generator._settings if isinstance(generator, HybridCandidateGenerator) else None
        fast, measured = (settings.fast_linear, not settings.cost) if settings else (True, True)
        self._target = ProfiledModel(module, fast, measured)
        self._small: list[Small] = []  # the draft model and the companion
        if self._direct and settings:
            self._settings = settings.exiting_after(prepared.early_exit)
            self._small = small_models(self._settings, module)
        self._tap = next((m.tap for m in self._small if isinstance(m, AttachedHead)), None)
        rows, length = prepared.ids.shape
        self._choice = options.read_choice(prepared.config, prepared.processors, rows)
        self._stopping = options.read_stopping(prepared.config, prepared.criteria, length)

    def obstacle(self) -> str | None:
        """Why this call must run as plain decoding, if it must."""
        ids, inputs, target = self._prepared.ids, self._prepared.inputs, self._target
        if not self._direct and len(ids) > 1:
            return f"{type(self._generator).__name__}.get_candidates takes one row, not a batch"
        if getattr(self._generator, "requires_model_outputs", False):
            return f"{type(self._generator).__name__} needs the target's inner outputs"
        positions = inputs.get("position_ids")
        start = ids.shape[1] if positions is None else int(positions.max()) + 1
        if reason := fallback.after_preparation(target, inputs, start + self._stopping.budget - 1):
            return reason
        name = type(target.module).__name__
        try:
            with in_use([target]):
                ability = target.ability
        except Exception as error:  # if the fault is real, plain decoding will raise it
            return f"{name} could not be probed ({error!r})"
        if ability == NOTHING:
            hint = "; it is in training mode, so try eval()" if target.module.training else ""
            return f"{name} gives other logits for several tokens in one pass than one by one{hint}"
        return None

    def run(self) -> Any:
        prepared, target, stats = self._prepared, self._target, self._stats
        cache = prepared.inputs[target.cache_keyword]
        as_dict = prepared.config.return_dict_in_generate
        wants_cache = bool(as_dict or getattr(cache, "_is_user_defined", False))
        with in_use([target, *self._small]), ExitStack() as stack:
            padding = target.padding if len(prepared.ids) > 1 else 1.0
            emitter, chooser = self._emitter()
            policy = self._own_policy(emitter, chooser, padding) if self._direct else None
            stats._lap("setup")
            logits, prefilled = self._prefill()
            if self._tap:
                self._tap.keep_prompt(emitter.transcript.mask)
            runner = target.runner(prefilled)
            stack.callback(runner.close, wants_cache)
            verifier = Verifier(runner, emitter, target.cost, padding, wants_cache, self._tap)
            if policy is None:
                policy = ExternalPolicy(
                    self._generator, emitter.transcript, verifier, target.vocab_size
                )
            decode(logits, policy, verifier, emitter, stats)
        self._finish(emitter)
        if not as_dict:
            return emitter.sequences()
        return GenerateDecoderOnlyOutput(
            emitter.sequences(), chooser.scores, chooser.logits, **{_CACHE_FIELD: cache}
        )

    def _emitter(self) -> tuple[Emitter, Chooser]:
        prepared, batch = self._prepared, len(self._prepared.ids) > 1
        lockstep = batch and options.needs_whole_columns(self._choice, prepared.processors)
        lockstep |= not all(model.trees for model in (self._target, *self._small))
        transcript = Transcript(prepared.ids, prepared.inputs.get("attention_mask"))
        chooser = Chooser(self._choice, transcript, lockstep, batch or bool(self._small))
        stream = None if prepared.streamer is None else prepared.streamer.put
        return Emitter(transcript, chooser, self._stopping, lockstep, stream), chooser

    def _own_policy(self, emitter: Emitter, chooser: Chooser, padding: float) -> Policy:
        settings, target, transcript = self._settings, self._target, emitter.transcript
        tokenizer = self._prepared.tokenizer
        learned = learned_about(settings, target.module, self._choice.sample, tokenizer)
        budget = self._stopping.budget
        session = open_session(settings, learned, transcript.prompts(), budget, target.cost)
        session.vocab_size, session.trees = target.vocab_size, target.trees
        session.lockstep = emitter.lockstep
        session.padding = 1.0 if settings.cost else padding  # a fixed curve is the same anywhere
        add_small_models(session, settings, self._small, transcript, chooser)
        self._session = session
        return settings.make_policy(session)

    def _prefill(self) -> tuple[Tensor, Prefilled]:
        """Transformers' own prefill, which knows about chunks and caches that hold a prefix."""
        prepared, target = self._prepared, self._target
        with target.tuned(), self._tap.listening() if self._tap else nullcontext():
            output = target.module._prefill(prepared.ids, prepared.config, prepared.inputs)
        cache, mask = prepared.inputs[target.cache_keyword], prepared.inputs.get("attention_mask")
        rows, positions = len(prepared.ids), prepared.inputs.get("position_ids")
        if positions is None:
            following = [prepared.ids.shape[1]] * rows
        else:
            following = (positions[:, -1] + 1).expand(rows).tolist()
        return output.logits[:, -1:].clone(), Prefilled(cache, mask, following)

    def _finish(self, emitter: Emitter) -> None:
        stats = self._stats
        stats.target_passes = 1 + self._target.passes
        stats.drafter_passes, stats.companion_passes, *_ = *(m.passes for m in self._small), 0, 0
        stats._close(emitter.sources())
        if self._direct:
            rows = [(own, emitter.length(row)) for row, own in enumerate(self._session.requests)]
            for request, length in rows:
                request.finish(length)
            for listener in tuple(self._settings.listeners):
                listener(self._target.module.name_or_path, rows)
        stats._lap("emit")
