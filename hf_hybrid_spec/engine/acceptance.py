"""Walking verified drafts token by token, and emitting what plain decoding would."""

from contextlib import suppress
from typing import Protocol

import torch
from torch import Tensor

from hf_hybrid_spec.engine.draws import Draws
from hf_hybrid_spec.engine.logits import TargetLogits
from hf_hybrid_spec.engine.reports import logprobs_of
from hf_hybrid_spec.engine.sampler import CANNOT_SAMPLE, NO_TOKEN, draw_on_cpu
from hf_hybrid_spec.engine.scoring import Scorer
from hf_hybrid_spec.engine.sequence import Sequence
from hf_hybrid_spec.engine.stream import can_draw_ahead
from hf_hybrid_spec.machine.interpreting import is_interpreting
from hf_hybrid_spec.policy.draft import ROOT, Draft, Id, Outcome


class RowGroup(Protocol):
    """What ties together the rows of one generate() call."""

    def begin(self) -> None:
        """A pass has ended, and its tokens are about to be chosen."""

    def process(self, logits: Tensor) -> Tensor | None:
        """The scores for these logits [rows, vocab], or None if the rows are to work them out."""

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

    @property
    def runs_users_code(self) -> bool:
        """Whether anything between two tokens might draw random numbers of its own."""


def plan_draws(
    sequences: dict[Id, Sequence], drafts: dict[Id, Draft], group: RowGroup | None
) -> Draws | None:
    """An accelerator draws at every node, to be waited for once; a CPU only at accepted ones.

    A row with a processor that must see each token in turn is left out, and draws as on a CPU.
    """
    prompt = next(iter(sequences.values())).sampler.prompt
    if (prompt.is_cpu and not is_interpreting()) or (group and group.needs_logits):
        return None
    samplers = {
        id: sequence.sampler
        for id, sequence in sequences.items()
        if not sequence.sampler.is_argmax and sequence.sampler.config.all_stages is not None
    }
    if any(sampler.uses_global_stream for sampler in samplers.values()):
        has_stream_alone = len(sequences) == 1 and group is not None and not group.runs_users_code
        if not (has_stream_alone and can_draw_ahead(prompt.device)):
            samplers = {id: each for id, each in samplers.items() if not each.uses_global_stream}
    draws = Draws(samplers, drafts) if samplers else None
    return draws if draws and draws.sizes else None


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
            try:
                sequences[id].append(chosen)
            except Exception as error:
                _fail(sequences[id], group, error)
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
    logits.keep_draws(max(len(outcome.tokens) for outcome in outcomes.values()))
    _report(sequences, outcomes, logits)
    return outcomes


def _choose(
    sequences: dict[Id, Sequence],
    nodes: dict[Id, int],
    logits: TargetLogits,
    group: RowGroup | None,
) -> list[int]:
    """The token after each row's node."""
    is_argmax = group is None or group.is_argmax
    tokens, undecided = {}, {}
    for id, node in nodes.items():
        if id in logits.drawn_rows or (is_argmax and sequences[id].sampler.is_argmax):
            tokens[id] = logits.best(id, node)
        else:
            undecided[id] = node
    if undecided:
        tokens |= zip(undecided, _draw(sequences, undecided, logits, group), strict=True)
    for id, token in tokens.items():
        if token == NO_TOKEN:
            _fail(sequences[id], group, RuntimeError(CANNOT_SAMPLE))
    return [tokens[id] for id in nodes]


def _draw(
    sequences: dict[Id, Sequence],
    nodes: dict[Id, int],
    logits: TargetLogits,
    group: RowGroup | None,
) -> list[int]:
    """The token after each of these rows' nodes, by their processors themselves."""
    rows = [sequences[id] for id in nodes]
    samplers = [row.sampler for row in rows]
    scores = None if group is None else group.process(logits.at(nodes.items()))
    if scores is None:
        scores = _scores(rows, nodes, logits, group)
    for index, row in enumerate(rows):
        if row.report.wants_scores:
            row.report.scores[row.request.generated] = scores[index]
    if scores.is_cpu and all(sampler.noise is not None for sampler in samplers):
        return draw_on_cpu(samplers, scores)
    if not any(sampler.config.sample for sampler in samplers):
        return scores.argmax(1).tolist()
    tokens = []
    for row, row_scores in zip(rows, scores, strict=True):
        try:
            tokens.append(row.sampler.draw(row_scores))
        except Exception as error:
            _fail(row, group, error)
            tokens.append(row.sampler.prompt.new_zeros(()))  # any token will do
    return torch.stack(tokens).tolist()


def _scores(
    rows: list[Sequence], nodes: dict[Id, int], logits: TargetLogits, group: RowGroup | None
) -> Tensor:
    """Rows share the calls of their processors if they all can."""
    configs = [row.sampler.config for row in rows]
    if len(rows) > 1 and all(
        each.masker is None and each.all_stages is not None for each in configs
    ):
        with suppress(Exception):  # one row at a time then shows whose error it is
            scorer = Scorer([(row.sampler, ()) for row in rows])
            return scorer.without_noise(logits.at(nodes.items()))
    scores = []
    for row, row_logits in zip(rows, logits.at(nodes.items()), strict=True):
        try:
            scores.append(row.sampler.process(row_logits))
        except Exception as error:
            _fail(row, group, error)
            scores.append(torch.zeros_like(row_logits, device=row.sampler.prompt.device).float())
    return torch.stack(scores)


def _report(
    sequences: dict[Id, Sequence], outcomes: dict[Id, Outcome], logits: TargetLogits
) -> None:
    """Give the sequences that ask for them the distributions of their new tokens."""
    places, tokens, listening = [], [], []
    for id, outcome in outcomes.items():
        report, count = sequences[id].report, len(outcome.tokens)
        if report.alternatives is None and not report.wants_tensors:
            continue
        nodes = [(id, node) for node in (ROOT, *outcome.path)][:count]
        if report.wants_tensors:
            report.keep_logits(sequences[id].request.generated - count, logits.at(nodes))
        if report.alternatives is not None:
            places += nodes
            tokens += outcome.tokens
            listening += [(report.logprobs, report.alternatives)] * count
    if places:
        most = max(alternatives for _, alternatives in listening)
        entries = logprobs_of(logits.at(places), tokens, most)
        for (logprobs, alternatives), entry in zip(listening, entries, strict=True):
            logprobs.append(entry[: 1 + alternatives])


def _fail(sequence: Sequence, group: RowGroup | None, error: Exception) -> None:
    """An error ends only its own sequence, unless the rows belong to one call."""
    if group is not None:
        raise error
    sequence.fail(error)
