"""The probe's trial of the graph runner."""

from dataclasses import replace

import torch
from torch import Tensor

from hf_hybrid_spec.backends.cuda.passes import Passes
from hf_hybrid_spec.backends.cuda.runner import GraphRunner
from hf_hybrid_spec.policy.draft import ROOT, Draft
from hf_hybrid_spec.target.model import CausalLM, Prefilled


def graph_trial(
    passes: Passes,
    adopts: bool,
    model: CausalLM,
    prompts: dict[int, list[int]],
    start: Prefilled,
    tokens: list[int],
) -> Tensor:
    """The tokens run among decoys, in two trees. The second replays the first one's graph.

    With `adopts` it starts from the model's own prefill, which the probe may have lengthened.
    """
    runner = GraphRunner(model, passes)
    if adopts:
        runner.adopt(start)
    else:
        runner.prefill(prompts)
    runner.passes = replace(passes, must_replay=True)
    first, second, third, *decoys = tokens
    early_tree = Draft([first, *decoys, second], [ROOT, 0, 1, 0, 0])
    early = runner.forward(dict.fromkeys(prompts, early_tree))
    runner.commit({row: [0, 4] for row in prompts})
    late_tree = Draft([decoys[0], first, third, *decoys[1:]], [ROOT, 0, ROOT, 2, 1])
    late = runner.forward(dict.fromkeys(prompts, late_tree))
    steps = [[early.at(row, 0), early.at(row, 4), late.at(row, 2)] for row in prompts]
    return torch.stack([torch.stack(logits) for logits in steps])
