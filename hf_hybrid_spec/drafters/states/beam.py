"""Growing a whole draft on the device, with no read between its levels."""

import torch
from torch import Tensor

from hf_hybrid_spec.drafters.guesses import Guesses, guess, tree_of
from hf_hybrid_spec.drafters.states.network import BlockNetwork, DraftNetwork, NetworkOutput
from hf_hybrid_spec.drafters.states.step import DraftStep, Level
from hf_hybrid_spec.drafters.vocabulary import resized


def whole_draft(
    network: DraftNetwork,
    step: DraftStep,
    warps: Tensor | None,
    levels: int,
    width: int,
    vocab: int,
) -> list[Tensor]:
    """The `tree_of` the step's rows. Each level below the root has the `width` likeliest paths."""
    rows = len(step.tokens)
    confidences = []

    def guesses_of(prediction: NetworkOutput, depths: slice) -> Guesses:
        if prediction.confidence is not None:
            confidences.append(prediction.confidence.view(rows, -1))
        return guess(resized(prediction.logits, vocab).unflatten(0, (rows, -1)), warps, depths)

    network.read(step)
    prediction = network.root(step)
    found = [guesses_of(prediction, slice(0, 1))]
    if isinstance(network, BlockNetwork) and not network.memory and not confidences:
        if levels > 1:  # the tokens do not matter, so one chain tells all
            depths = step.range(1, levels).expand(rows, -1)
            no_paths = depths[..., None][..., :0]
            chain = network.extend(step, Level(no_paths, depths, no_paths))
            found.append(guesses_of(chain, slice(1, levels)))
        return tree_of(found)
    width = min(width, vocab)
    each_row = step.range(rows)[:, None]
    paths = lineage = step.tokens[:, None, :0]
    chances = torch.ones_like(found[0].shares[..., 0])
    origins = []
    for depth in range(1, levels):
        candidates = chances[..., None] * found[-1].shares[..., :width]
        chances, picks = candidates.flatten(1).topk(width)
        parents, ranks = picks // width, picks % width
        tokens = found[-1].tokens[each_row, parents, ranks]
        first = (depth - 1) * width
        own_slots = step.range(first, first + width).expand(rows, -1)
        paths = torch.cat([paths[each_row, parents], tokens[..., None]], 2)
        lineage = torch.cat([lineage[each_row, parents], own_slots[..., None]], 2)
        inputs = None if prediction.outputs is None else prediction.outputs[each_row, parents]
        level = Level(paths, torch.full_like(tokens, depth), lineage, first, depth, inputs)
        prediction = network.extend(step, level)
        found.append(guesses_of(prediction, slice(depth, depth + 1)))
        first_parent = max(1 + first - width, 0)
        origins.append(torch.stack([first_parent + parents, ranks], 2))
    return tree_of(found, origins, confidences)
