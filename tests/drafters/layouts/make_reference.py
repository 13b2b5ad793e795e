"""Remakes reference/: drafters with random weights, saved and run by their authors' own code.

CI does not run this. Give it one author at a time, in an environment where their code imports:

    deepspec     a checkout of deepseek-ai/DeepSpec on PYTHONPATH, and transformers==5.10.2
    jetspec      a checkout of hao-ai-lab/JetSpec on PYTHONPATH, and transformers==5.10.2
    z-lab        dflash==0.1.0
    speculators  speculators==0.9.0, installed as ../eagle3/make_reference.py says

    PYTHONPATH=FOLDER_OF_THE_CHECKOUT python tests/drafters/layouts/make_reference.py AUTHOR

A case's expected.safetensors has the target's `text`, and the drafter's `logits` [length, depth,
vocabulary] after each of its first 10 to 20 tokens and then each start of `chain`.
"""

import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors.torch import save_file
from transformers import DynamicCache, LlamaConfig, Qwen3Config, Qwen3ForCausalLM

REFERENCE = Path(__file__).with_name("reference")
PROMPT, LENGTHS, CHAIN = [3, 7, 2, 9, 4, 11, 5, 8, 6], range(10, 21), [5, 2, 9, 7]
VOCAB, DRAFT_VOCAB, WIDTH, TARGET_LAYERS, MASK, BLOCK = 12, 10, 16, 6, 1, 5
SIZES = {"vocab_size": VOCAB, "hidden_size": WIDTH, "intermediate_size": 8, "head_dim": 4}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3}
WINDOWS |= {"use_sliding_window": True}
DFLASH2 = {"conv_kernel_size": 2, "conv_group_size": 4, "selector_rank": 3, "selector_top_k": 7}


def the_target():
    if not (REFERENCE / "target").exists():
        torch.manual_seed(2)  # one under which its text varies
        tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
        config = Qwen3Config(**SIZES | {"head_dim": 8}, **tokens, num_hidden_layers=TARGET_LAYERS)
        randomised(Qwen3ForCausalLM(config)).save_pretrained(REFERENCE / "target")
    return Qwen3ForCausalLM.from_pretrained(REFERENCE / "target")


def randomised(model):
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.normal_(float(tensor.ndim == 1 and "bias" not in name), 0.3)
    return model.eval()


class Arguments(dict):
    __getattr__ = dict.__getitem__


def deepspec_model(design, family, settings, **gemma):
    home = f"deepspec.modeling.{design.lower()}.{family.lower()}"
    config = Qwen3Config(**SIZES, num_hidden_layers=TARGET_LAYERS)
    if family == "Gemma4":
        text = SIZES | {"num_hidden_layers": TARGET_LAYERS, "hidden_size_per_layer_input": 0}
        text |= {"global_head_dim": 16, "num_global_key_value_heads": 1}
        text |= {"final_logit_softcapping": 3.0, **gemma}
        config = transformers.Gemma4Config(text_config=text)
    build = import_module(f"{home}.config").build_draft_config
    config = build(target_config=config, model_args=Arguments(settings))
    config._attn_implementation = "sdpa"
    return randomised(getattr(import_module(home), f"{family}{design}Model")(config))


def deepspec_block(target, family="Qwen3", markov=None, with_markov=True, **gemma):
    from deepspec.modeling.dspark.common import extract_context_feature

    settings = {"num_draft_layers": 2, "target_layer_ids": [-1, 1, 4], "block_size": BLOCK}
    settings |= {"mask_token_id": MASK, "num_anchors": 8, "markov_head_type": markov}
    settings |= {"markov_rank": 3 if markov else 0, "confidence_head_alpha": float(bool(markov))}
    settings |= {"confidence_head_with_markov": with_markov}
    model = deepspec_model("DSpark", family, settings, **gemma)

    def run(text, states):
        outputs = model._forward_backbone(
            target_hidden_states=extract_context_feature(states, model.target_layer_ids),
            noise_embedding=model.embed_tokens(block_after(text)),
            position_ids=torch.arange(len(text) - 1 + BLOCK)[None],
            is_causal=False,
        )
        logits, previous = model.compute_logits(outputs), torch.tensor([text[-1:] + CHAIN])
        if not markov:
            return {"logits": logits[0]}
        logits = model.markov_head.apply_block_logits(
            logits[None], token_ids=previous[None], hidden_states=outputs[None]
        )
        confidence = model.predict_confidence_step(outputs, previous).sigmoid()
        return {"logits": logits[0, 0], "confidence": confidence[0]}

    return model, run


def deepspec_eagle3(target, family="Qwen3", **gemma):
    from deepspec.modeling.eagle3 import extract_eagle3_context_feature

    settings = {"target_layer_ids": [0, 1, 2, 3, 4], "ttt_length": 7, "step_loss_decay": 0.8}
    settings |= {"draft_num_hidden_layers": 1, "target_model_name_or_path": "team/target"}
    model = deepspec_model("Eagle3", family, settings, **gemma)

    def run(text, states):
        features = extract_eagle3_context_feature(states, model.target_layer_ids)
        ids, cache = torch.tensor([text[1:]]), DynamicCache()
        outputs = [model.extend_draft_cache(features, ids, torch.arange(len(ids.T))[None], cache)]
        for position, token in enumerate(CHAIN, len(text) - 1):
            step = torch.tensor([[token]]), torch.tensor([[position]])
            outputs.append(model.extend_draft_cache(outputs[-1], *step, cache))
        return {"logits": model.compute_logits(torch.cat(outputs, 1))[0]}

    return model, run


def block_after(text):
    return torch.tensor([text[-1:] + [MASK] * (BLOCK - 1)])


def z_lab_config(section, **settings):
    section = {"mask_token_id": MASK, "target_layer_ids": [0, 2, 5], **section}
    settings |= {"num_hidden_layers": 2, "num_target_layers": TARGET_LAYERS, "block_size": BLOCK}
    return Qwen3Config(**SIZES, **settings, dflash_config=section, attn_implementation="sdpa")


def jetspec(target):
    from jetspec.draft_head_adapter import DraftHeadTreeDrafter
    from jetspec.models.draft_head import DFlashDraftModel, extract_context_feature

    model = randomised(DFlashDraftModel(z_lab_config({"causal_head": True}, attention_bias=True)))

    def run(text, states):
        drafter = DraftHeadTreeDrafter(model, target, BLOCK, model.target_layer_ids)
        features = extract_context_feature(states, model.target_layer_ids)
        return {"logits": drafter.propose_logits(torch.tensor([text]), BLOCK - 1, features)[0]}

    return model, run


def z_lab_dflash2(target):
    from dflash.model import DFlash2DraftModel, extract_context_feature

    section = DFLASH2 | {"output_multiplier": 0.5, "final_logit_softcapping": 2.0}
    model = randomised(DFlash2DraftModel(z_lab_config(section, **WINDOWS, is_causal=False)))

    def run(text, states):
        outputs = model(
            target_hidden=extract_context_feature(states, model.target_layer_ids),
            noise_embedding=target.model.embed_tokens(block_after(text)),
            position_ids=torch.arange(len(text) - 1 + BLOCK)[None],
        )
        logits = []
        for output, previous in zip(outputs[0, 1:], text[-1:] + CHAIN, strict=False):
            place = output[None, None], torch.tensor([previous])
            _, tokens, shares = model.propose(*place, target.lm_head, temperature=1.0)
            logits.append(over_vocabulary(shares[0].log(), tokens[0]))
        return {"logits": torch.cat(logits)}

    return model, run


def over_vocabulary(logits, tokens):
    impossible = torch.full((len(logits), VOCAB), -torch.inf)
    return impossible.scatter(1, tokens.expand_as(logits), logits)


def speculator(kind, layer, depth, **settings):
    """The model, the module that defines it, and the tokens of its vocabulary."""
    from speculators import SpeculatorModel, SpeculatorsConfig, VerifierConfig
    from speculators.proposals.greedy import GreedyTokenProposalConfig

    about = SpeculatorsConfig(
        algorithm=kind,
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=depth)],
        default_proposal_method="greedy",
        verifier=VerifierConfig(name_or_path=str(REFERENCE / "target"), architectures=[]),
    )
    layer._attn_implementation = "eager"
    model_class = SpeculatorModel.registry[kind]
    settings |= {"transformer_layer_config": layer, "mask_token_id": MASK}
    model = randomised(model_class(model_class.config_class(speculators_config=about, **settings)))
    size = settings["draft_vocab_size"]
    ids = torch.randperm(VOCAB)[:size].sort().values
    model.load_vocab_mappings(torch.isin(torch.arange(VOCAB), ids), ids - torch.arange(size))
    model.load_verifier_weights()
    model.config.speculators_config.verifier.name_or_path = "team/target"
    return model, import_module(model_class.__module__), ids


def training_inputs(features, ids):
    """The arguments of a training pass. The `features` that are added as padding are never seen."""
    features = torch.nn.functional.pad(features, (0, 0, 0, len(ids) - features.shape[1]))
    ids = torch.tensor([ids])
    inputs = {"hidden_states": features, "input_ids": ids, "document_ids": torch.zeros_like(ids)}
    return inputs | {"verifier_last_hidden_states": features[..., :WIDTH]}


def speculators_block(target, kind, layer, draft_vocab_size=VOCAB, **settings):
    state_ids = [1, 3, 5]
    first = 0 if settings.get("sample_from_anchor", kind == "dspark") else 1
    settings |= {"aux_hidden_state_layer_ids": state_ids, "block_size": BLOCK}
    model, module, ids = speculator(
        kind, layer, BLOCK - first, draft_vocab_size=draft_vocab_size, **settings
    )

    def run(text, states):
        features = torch.cat([states[index] for index in state_ids], 2)
        inputs = training_inputs(features, [*text, *CHAIN, 0])
        inputs["loss_mask"] = (torch.arange(len(text) + BLOCK) == len(text) - 1)[None].float()
        if kind == "dflash2":
            outputs, logits, _, _, places = model._backbone_forward(**inputs, max_anchors=1)
            previous = model._predecessor_ids(inputs["input_ids"], places)
            tokens, scores = model.candidate_selector.select(logits, outputs, previous)
            return {"logits": over_vocabulary(scores[0], tokens[0])[first:]}
        with mock.patch.object(module, "compute_metrics", return_value=(0, {})) as metrics:
            model(**inputs, max_anchors=1)
        logits, _, confidence, *_ = metrics.call_args.args
        found = {"logits": over_vocabulary(logits[0], ids)[first:]}
        return found | ({"confidence": confidence[0, first:].sigmoid()} if kind == "dspark" else {})

    return model, run


def speculators_peagle(target, layer, **settings):
    state_ids = [1, 3, 5]
    settings["eagle_aux_hidden_state_layer_ids"] = state_ids
    model, module, ids = speculator("peagle", layer, BLOCK, **settings)

    def run(text, states):
        """Its trainer pairs each state with the next token, and puts masks after chosen anchors."""
        features = torch.cat([states[index] for index in state_ids], 2)
        count = len(text) - 1
        anchors = torch.tensor([*range(count), *[count - 1] * (BLOCK - 1)])
        depths = torch.tensor([*[0] * count, *range(1, BLOCK)])
        with (
            mock.patch.object(module, "generate_cod_sample_indices", lambda **_: (anchors, depths)),
            mock.patch.object(module, "compute_metrics", return_value=(0, {})) as metrics,
        ):
            model(**training_inputs(features, text[1:] + CHAIN))
        return {"logits": over_vocabulary(metrics.call_args.kwargs["logits"][0, -BLOCK:], ids)}

    return model, run


def layers(kind, count=2, **settings):
    return kind(**SIZES, **settings, num_hidden_layers=count)


CASES = {
    "deepspec": {
        "dflash": deepspec_block,
        "dspark": partial(deepspec_block, markov="vanilla"),
        "dspark-rnn": partial(deepspec_block, markov="rnn", with_markov=False),
        "dspark-gemma4": partial(
            deepspec_block, family="Gemma4", markov="gated", attention_k_eq_v=True
        ),
        "dflash-gemma4": partial(deepspec_block, family="Gemma4"),
        "eagle3": deepspec_eagle3,
        "eagle3-gemma4": partial(deepspec_eagle3, family="Gemma4", attention_k_eq_v=True),
    },
    "jetspec": {"causal": jetspec},
    "z-lab": {"dflash2": z_lab_dflash2},
    "speculators": {
        "dflash": partial(
            speculators_block,
            kind="dflash",
            layer=layers(LlamaConfig, **WINDOWS),
            draft_vocab_size=DRAFT_VOCAB,
        ),
        "dspark": partial(
            speculators_block,
            kind="dspark",
            layer=layers(Qwen3Config),
            draft_vocab_size=DRAFT_VOCAB,
            markov_rank=3,
        ),
        "dspark-gated": partial(
            speculators_block,
            kind="dspark",
            layer=layers(Qwen3Config, 1),
            markov_rank=3,
            markov_head_type="gated",
            sample_from_anchor=False,
        ),
        "dflash2": partial(
            speculators_block,
            kind="dflash2",
            layer=layers(Qwen3Config, **WINDOWS),
            **DFLASH2 | {"conv_kernel_size": 3},
        ),
        "peagle": partial(
            speculators_peagle,
            layer=layers(Qwen3Config, **WINDOWS),
            draft_vocab_size=DRAFT_VOCAB,
            norm_before_residual=True,
            fc_norm=True,
        ),
        "peagle-llama": partial(
            speculators_peagle,
            layer=layers(LlamaConfig, 1),
            draft_vocab_size=VOCAB,
            norm_before_fc=True,
            norm_output=True,
        ),
    },
}


@torch.no_grad()
def main(author):
    target = the_target()
    text = target.generate(torch.tensor([PROMPT]), max_length=LENGTHS.stop)[0].tolist()
    for name, make in CASES[author].items():
        torch.manual_seed(0)
        model, run = make(target)
        rows = []
        for length in LENGTHS:
            states = target(torch.tensor([text[: length - 1]]), output_hidden_states=True)
            rows.append(run(text[:length], states.hidden_states))
        folder = REFERENCE / f"{author}-{name}"
        model.save_pretrained(folder)
        for code in folder.glob("*.py"):
            code.unlink()
        expected = {key: torch.stack([row[key] for row in rows]) for key in rows[0]}
        expected |= {"text": torch.tensor(text), "chain": torch.tensor(CHAIN)}
        save_file(expected, folder / "expected.safetensors")


if __name__ == "__main__":
    main(*sys.argv[1:])
