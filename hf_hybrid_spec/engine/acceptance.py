"""Walking verified drafts token by token, and emitting what plain decoding would."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor

from hf_hybrid_spec.engine.logits import TargetLogits
from hf_hybrid_spec.engine.sampler import CANNOT_SAMPLE, NO_TOKEN
from hf_hybrid_spec.engine.scoring import Draws
from hf_hybrid_spec.engine.sequence import Sequence
from hf_hybrid_spec.policy.draft import ROOT, Draft, Id, Outcome


class RowGroup(Protocol):
    """What ties together the rows of one generate() call."""

    def begin(self) -> None:
        """A pass has ended, and its tokens are about to be chosen."""

    def process(self, logits: dict[Id, Tensor]) -> Tensor | None:
        """The scores [rows, vocab] of these rows, or None if each is to work out its own."""

    def advance(self) -> bool:
        """Each row that was processed has a new token. This may stop sequences.

        Returns whether the rest of the pass still holds: the user's code may change the model.
        """

    @property
    def is_argmax(self) -> bool:
        """Whether `process` has nothing to do."""

    @property
    def needs_logits(self) -> bool:
        """Whether `process` does more than the rows could each do for themselves."""


def plan_draws(
    sequences: dict[Id, Sequence], drafts: dict[Id, Draft], group: RowGroup | None
) -> Draws | None:
    """An accelerator draws at every node, to be waited for once; a CPU only at accepted ones."""
    if next(iter(sequences.values())).sampler.prompt.is_cpu or (group and group.needs_logits):
        return None
    samplers = {id: sequence.sampler for id, sequence in sequences.items()}
    is_greedy = all(sampler.is_argmax for sampler in samplers.values())
    if is_greedy or not all(sampler.is_stateless for sampler in samplers.values()):
        return None
    return Draws(samplers, drafts)


def accept(
    sequences: dict[Id, Sequence],
    drafts: dict[Id, Draft],
    logits: TargetLogits,
    lockstep: bool = False,
    group: RowGroup | None = None,
) -> dict[Id, Outcome]:
    """Emit the target's token, and go on for as long as the draft holds that token.

    Without a `group` the rows are strangers, so an error of one row's ends only that row.
    """
    outcomes = {
        id: Outcome(draft, [], [], logits.tops(id, len(draft))) for id, draft in drafts.items()
    }
    if group is not None:
        group.begin()
    nodes = dict.fromkeys(outcomes, ROOT)  # how far each row that goes on has come in its draft
    while nodes:
        following = {}  # the nodes that hold the tokens which are now emitted
        for id, chosen in zip(nodes, _choose(sequences, nodes, logits, group), strict=True):
            with _isolated(sequences[id], group):
                sequences[id].append(chosen)
            token = sequences[id].request.tokens[-1]
            outcomes[id].tokens.append(token)
            if (child := drafts[id].child(nodes[id], token)) is not None:
                following[id] = child
        if group is not None and not group.advance():
            break
        writing = {id: node for id, node in following.items() if not sequences[id].finished}
        if lockstep and not (writing and len(following) == len(nodes)):
            break
        nodes = following if lockstep else writing
        for id, node in nodes.items():
            outcomes[id].path.append(node)
            sequences[id].sources[-1] = drafts[id].sources[node]
    return outcomes


def _choose(
    sequences: dict[Id, Sequence],
    nodes: dict[Id, int],
    logits: TargetLogits,
    group: RowGroup | None,
) -> list[int]:
    """The token after each row's node."""
    samplers = [sequences[id].sampler for id in nodes]
    if logits.is_drawn or (
        all(sampler.is_argmax for sampler in samplers) and (group is None or group.is_argmax)
    ):
        tokens = [logits.best(id, node) for id, node in nodes.items()]
    else:
        rows = {id: logits.at(id, node) for id, node in nodes.items()}
        together = None if group is None else group.process(rows)
        drawn = []
        for index, (id, sampler) in enumerate(zip(nodes, samplers, strict=True)):
            drawn.append(sampler.prompt.new_zeros(()))  # if the row fails, any token will do
            with _isolated(sequences[id], group):
                scores = sampler.process(rows[id]) if together is None else together[index]
                drawn[-1] = sampler.draw(scores)
        tokens = torch.stack(drawn).tolist()
    for id, token in zip(nodes, tokens, strict=True):
        if token == NO_TOKEN:
            with _isolated(sequences[id], group):
                raise RuntimeError(CANNOT_SAMPLE)
    return tokens


@contextmanager
def _isolated(sequence: Sequence, group: RowGroup | None) -> Iterator[None]:
    """An error in here ends only this sequence, unless the rows belong to one call."""
    try:
        yield
    except Exception as error:
        if group is not None:
            raise
        sequence.fail(error)
