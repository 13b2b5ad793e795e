"""Remakes reference/ with the speculators package, and checks that it loads a head of ours.

CI does not run this. It needs an environment of its own:

    pip install torch transformers==5.17.0 pydantic pydantic-settings loguru datasets openai \
        typer rich psutil
    pip install --no-deps speculators==0.9.0 hs-connectors==0.9.0
    python tests/drafters/eagle3/make_reference.py [FOLDER_OF_A_HEAD]
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from speculators import SpeculatorsConfig, VerifierConfig
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig
from transformers import LlamaConfig, Qwen3Config

ROWS, STEPS, WIDTH, VOCAB, DRAFT_VOCAB = 9, 4, 16, 40, 24
ON = {"norm_before_residual": True, "norm_output": True}
SCALED = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
SCALED |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 16}
CASES = {
    "flags-off": (LlamaConfig, {}, {}),
    "flags-on": (LlamaConfig, {"rope_parameters": SCALED}, ON | {"norm_before_fc": True}),
    "qwen3-fc-norm": (Qwen3Config, {}, ON | {"fc_norm": True}),
}


def build(kind, changes, flags):
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    sizes |= {"vocab_size": VOCAB, "hidden_size": WIDTH, "intermediate_size": 24}
    layer = kind(**sizes, **changes, num_hidden_layers=1, attn_implementation="eager")
    about = SpeculatorsConfig(
        algorithm="eagle3",
        proposal_methods=[GreedyTokenProposalConfig()],
        default_proposal_method="greedy",
        verifier=VerifierConfig(name_or_path=None, architectures=[]),
    )
    config = Eagle3SpeculatorConfig(
        transformer_layer_config=layer,
        draft_vocab_size=DRAFT_VOCAB,
        speculators_config=about,
        **flags,
    )
    model = Eagle3DraftModel(config)
    for weight in model.parameters():
        weight.data.normal_(float(weight.ndim == 1), 0.3)
    ids = torch.randperm(VOCAB)[:DRAFT_VOCAB].sort().values
    model.load_vocab_mappings(torch.isin(torch.arange(VOCAB), ids), ids - torch.arange(DRAFT_VOCAB))
    return model


@torch.no_grad()
def run(model, features, ids):
    logits = []
    model.lm_head.register_forward_hook(lambda _, __, output: logits.append(output[0]))
    model(features[None], ids[None], torch.zeros(1, len(ids), dtype=torch.long), ttt_steps=STEPS)
    return torch.stack(logits)


def main():
    torch.manual_seed(0)
    if sys.argv[1:]:
        model = Eagle3DraftModel.from_pretrained(sys.argv[1])
        loaded, saved = model.state_dict(), load_file(Path(sys.argv[1], "model.safetensors"))
        assert all(loaded[name].equal(tensor) for name, tensor in saved.items())
        print(f"Loaded all {len(saved)} tensors. From the target:", *loaded.keys() - saved.keys())
        return
    for name, case in CASES.items():
        model, folder = build(*case), Path(__file__).with_name("reference") / name
        model.save_pretrained(folder)
        for extra in folder.glob("*.py"):
            extra.unlink()
        inputs = {"features": torch.randn(ROWS, 3 * WIDTH), "ids": torch.randint(VOCAB, (ROWS,))}
        save_file(inputs | {"logits": run(model, **inputs)}, folder / "expected.safetensors")


if __name__ == "__main__":
    main()
