"""The backend "fused": a whole pass in our compiled code, on a CPU, in float32."""

from hf_hybrid_spec.backends.contract import NO_ADVICE, Backend, Lasting, SmallCopy
from hf_hybrid_spec.backends.cpu import bfloat16, routes
from hf_hybrid_spec.backends.cpu.bfloat16 import ModelsPart
from hf_hybrid_spec.backends.cpu.copy_keeper import CopyKeeper
from hf_hybrid_spec.backends.cpu.decoder import FusedDecoder
from hf_hybrid_spec.backends.cpu.runner import FusedRunner
from hf_hybrid_spec.backends.cpu.small_copy import FusedCopy
from hf_hybrid_spec.backends.obstacles import obstacle_to_trees
from hf_hybrid_spec.backends.probe import resume_trial
from hf_hybrid_spec.backends.use import ModelUse
from hf_hybrid_spec.policy.cost import CostByContext, knee_of
from hf_hybrid_spec.target.trainers import autocast_dtype, is_checkpointing

# The fused decoder reads a prompt as fast in small chunks, and a short request waits less for one.
_CHUNK_TOKENS = 64
_DID_NOT_RUN = "The fused CPU decoder did not run: {}."


class FusedBackend(Backend):
    name = "fused"

    def __init__(self, use: ModelUse, decoder: FusedDecoder, model_prefills: bool) -> None:
        """With `model_prefills`, the model's own forward runs prompts that the decoder could."""
        super().__init__(use)
        self._decoder, self._model_prefills = decoder, model_prefills
        decoder.picks_routes = use.needs.measured and routes.has_matrix_units()
        if model_prefills:
            use.advice.append(bfloat16.PROMPT_ADVICE)
        if use.is_training:  # the step that follows needs the memory, and outdates the copy
            use.stack.callback(use.knowledge.once(CopyKeeper, CopyKeeper).forget)

    @classmethod
    def accept(cls, use: ModelUse) -> Backend | str:
        if use.model.device.type != "cpu":
            use.knowledge.made.pop(CopyKeeper, None)  # the model may have been moved from a CPU
            return NO_ADVICE
        if obstacle_to_trees(use):
            return NO_ADVICE
        decoder = _checked_decoder(use)
        if isinstance(decoder, str):
            return _DID_NOT_RUN.format(decoder)
        models_part = bfloat16.models_part(use, decoder.weights)
        if models_part is ModelsPart.ALL:
            return _DID_NOT_RUN.format(bfloat16.TOO_WIDE)
        return cls(use, decoder, model_prefills=models_part is ModelsPart.PROMPTS)

    def new_runner(self) -> FusedRunner:
        use = self.use
        self._runner = FusedRunner(use.model, self._decoder, use.owes_whole_text, use.forgets)
        return self._runner

    @property
    def prefills_itself(self) -> bool:
        return self.use.is_text and not self._model_prefills

    @property
    def is_full_precision(self) -> bool:
        return True

    @property
    def chunk_tokens(self) -> int:
        return min(super().chunk_tokens, _CHUNK_TOKENS)

    def measured_cost(self) -> CostByContext:
        """Its arithmetic is float32, however few bytes it reads."""
        weight_bytes = 1 if self._decoder.weights.is_quantized else self.use.model.dtype.itemsize
        return self.cost_curves(self.name, knee_of("cpu") * weight_bytes / 4)

    def lasting(self) -> dict[str, Lasting]:
        copy_cost = self._cost_of_copy()
        keeper = self.use.knowledge.once(CopyKeeper, CopyKeeper)
        return super().lasting() | {copy_cost.name: copy_cost, "steps without a copy": keeper}

    def small_copy(self) -> SmallCopy | str:
        if self._decoder.weights.is_quantized:
            return "the model is quantized"
        return FusedCopy(self.use, self._decoder, self._cost_of_copy(), lambda: self._runner)

    def precision_notice(self) -> str | None:
        model = self.use.model
        if model.is_full_precision or model.extra.has_media or self._model_prefills:
            return super().precision_notice()
        if self._decoder.weights.is_quantized:
            return (
                "this quantized model is computed in float32 on the CPU, so it gives the tokens of "
                "its dequantized weights. Plain decoding rounds more, and often writes another "
                "text."
            )
        kind = "model under autocast" if autocast_dtype(model.module) else "16-bit model"
        return (
            f"this {kind} is computed in float32 on the CPU, so it gives the tokens of "
            "`model.float()`. Plain decoding in 16 bits rounds more, and often writes another text."
        )

    def _cost_of_copy(self) -> CostByContext:
        """The 4-bit copy's bytes and its arithmetic both take a third of a 16-bit model's."""
        return self.cost_curves("copy", knee_of("cpu") / 2)


def _checked_decoder(use: ModelUse) -> FusedDecoder | str:
    """A decoder that gives the model's own logits, or the reason why there is none."""
    model = use.model
    if not use.needs.fast:
        return "`fast_linear` is off; leave it at its default"
    decoder = FusedDecoder.of(model.module, use.structure.code)
    if isinstance(decoder, str):
        return decoder
    # The first of four axes only tells texts apart, and new text is alike on the others.
    offsets, takes_axes = model.extra.offsets, decoder.weights.family.has_position_axes
    has_known_axes = offsets is None or (takes_axes and not offsets[-3:].any())
    if model.first_position or not has_known_axes:
        return "the model numbers its positions in its own way"
    if is_checkpointing(model.module) and not use.passes_probe(resume_trial):
        return "gradient checkpointing turns this model's cache off; call its eval()"
    if not use.verdicts.remembered(FusedDecoder, lambda: decoder.matches(model.module) or None):
        return "its logits are not those of the model's own forward"
    return decoder
