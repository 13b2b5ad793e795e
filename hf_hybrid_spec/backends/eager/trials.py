"""The probe's trials of the tree runner and the chain runner."""

import copy

import torch
from torch import Tensor

from hf_hybrid_spec.backends.eager.chain import ChainRunner
from hf_hybrid_spec.backends.eager.tree import TreeRunner
from hf_hybrid_spec.backends.windows import layer_windows
from hf_hybrid_spec.policy.draft import ROOT, Draft
from hf_hybrid_spec.target.caches import self_attention
from hf_hybrid_spec.target.kv import KV
from hf_hybrid_spec.target.model import CausalLM, Prefilled

_GAP = 300  # slots


class _WithGap(TreeRunner):
    """A long masked gap shows, even in low precision, if anything is counted in slots (ALiBi)."""

    def load(self, rows: dict[int, KV]) -> None:
        self._gap_starts = [kv.length for kv in rows.values()]
        for kv in rows.values():
            kv.tensors = [torch.nn.functional.pad(part, (0, 0, 0, _GAP)) for part in kv.tensors]
            kv.length += _GAP
        super().load(rows)

    def masks(self, trees: list[Draft]) -> Tensor:
        mask = super().masks(trees)
        assert isinstance(mask, Tensor)
        for row_mask, start in zip(mask, self._gap_starts, strict=True):
            row_mask[..., start : start + _GAP] = torch.finfo(mask.dtype).min
        return mask


def tree_trial(
    model: CausalLM, prompts: dict[int, list[int]], start: Prefilled, tokens: list[int]
) -> Tensor:
    """The tokens run among decoys that are then rejected. The second row falls one behind."""
    windows = layer_windows(model)
    assert windows is not None
    runner = TreeRunner(model, windows) if any(windows) else _WithGap(model, windows)
    runner.adopt(start)
    first, second, _, *decoys = tokens
    tree = Draft([first, *decoys, second], [ROOT, 0, 1, 0, 0])
    tree_pass = runner.forward(dict.fromkeys(prompts, tree))
    runner.commit({row: [0, 4][: 2 - row] for row in prompts})
    next_pass = runner.forward({row: Draft.chain(tokens[2 - row : 4]) for row in prompts})
    steps = [
        [tree_pass.at(row, 0), tree_pass.at(row, 4), next_pass.at(row, row)] for row in prompts
    ]
    return torch.stack([torch.stack(logits) for logits in steps])


def chain_trial(
    model: CausalLM, prompts: dict[int, list[int]], start: Prefilled, tokens: list[int]
) -> Tensor:
    """Two tokens run before decoys that are then rejected, and the third in a pass after that."""
    feeds = dict.fromkeys(prompts, Draft.chain(tokens[:2] + tokens[3:]))
    spoilt = copy.deepcopy(start)
    runner = ChainRunner(model)
    runner.adopt(start)
    wide_pass = runner.forward(feeds)
    runner.commit({row: [0, 1] for row in prompts})
    next_pass = runner.forward(dict.fromkeys(prompts, Draft.chain(tokens[2:4])))
    steps = [[wide_pass.at(row, 0), wide_pass.at(row, 1), next_pass.at(row, 0)] for row in prompts]
    logits = torch.stack([torch.stack(row_logits) for row_logits in steps])
    # Ignoring the recurrent state, as Mamba does in a wide pass, can hide within rounding error.
    if _spoil_recurrent_states(spoilt):
        runner.adopt(spoilt)
        if runner.forward(feeds).at(0, 0).equal(wide_pass.at(0, 0)):
            return torch.full_like(logits, torch.nan)
    return logits


def _spoil_recurrent_states(prefilled: Prefilled) -> bool:
    """Fill them with ones. Returns whether there are any."""
    has_states = False
    for layer in self_attention(prefilled.cache).layers:
        for state in getattr(layer, "recurrent_states", {}).values():
            if state is not None:
                state.fill_(1.0)
                has_states = True
    return has_states
