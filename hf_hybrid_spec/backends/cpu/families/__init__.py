"""Each family of models as a list of operations. A family says how it differs from Llama."""

from hf_hybrid_spec.backends.cpu.families import (
    gemma,
    gpt_oss,
    granite,
    lfm2,
    mistral,
    phi,
    qwen,
    qwen3_5,
)
from hf_hybrid_spec.backends.cpu.families.llama import Llama, SmolLM3

# By the name of the class of a model's decoder.
FAMILIES: dict[str, type[Llama]] = {
    "LlamaModel": Llama,
    "SmolLM3Model": SmolLM3,
    "MistralModel": mistral.Mistral,
    "MinistralModel": mistral.Ministral,
    "Ministral3Model": mistral.Ministral3,
    "MixtralModel": mistral.Mixtral,
    "Qwen2Model": qwen.Qwen2,
    "Qwen3Model": qwen.Qwen3,
    "Qwen3MoeModel": qwen.Qwen3Moe,
    "Qwen3NextModel": qwen3_5.Qwen3Next,
    "Qwen3_5TextModel": qwen3_5.Qwen3_5,
    "Qwen3_5MoeTextModel": qwen3_5.Qwen3_5Moe,
    "Gemma3TextModel": gemma.Gemma3,
    "Gemma4TextModel": gemma.Gemma4,
    "Gemma4UnifiedTextModel": gemma.Gemma4Unified,
    "GptOssModel": gpt_oss.GptOss,
    "Lfm2Model": lfm2.Lfm2,
    "Phi3Model": phi.Phi3,
    "GraniteModel": granite.Granite,
}
