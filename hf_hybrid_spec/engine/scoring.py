"""Stateless processors, noise and the draw, for all the nodes of a pass at once."""

from collections import defaultdict
from collections.abc import Hashable
from itertools import accumulate
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from hf_hybrid_spec.engine.runner import Forward
from hf_hybrid_spec.engine.sampler import Sampler, Stage, gumbel, highest
from hf_hybrid_spec.engine.transfer import Upload, rows_of
from hf_hybrid_spec.policy.draft import Draft, Id, Path

_MAX_PLACES = 256  # drawn together; sorting for top-p takes several times the scores' memory


class _StageCall(NamedTuple):
    """One call of a processor, for all the places that can share it."""

    stage: Stage
    columns: int  # of the longest text
    places: Upload | None  # None: all
    skips: Upload | None  # each place's `Stage.skip`, unless all are 0


class Scorer:
    """`Sampler.preview` for many places. Make it before the pass, whose upload it then shares.

    A place is a row's sampler, with a path of drafted tokens after the row's text.
    """

    def __init__(self, places: list[tuple[Sampler, Path]]) -> None:
        self._device = device = places[0][0].prompt.device
        lengths, keys = [], []
        for sampler, path in places:
            position = sampler.request.generated + len(path)
            lengths.append(sampler.prompt.shape[1] + position)
            keys.append(None if sampler.noise is None else sampler.noise.key(position))
        self._calls = _stage_calls(places, lengths, device)
        reads_tokens = any(call.stage.reads_tokens for call in self._calls)
        self._texts = _Texts(places, lengths) if reads_tokens else None
        # The distinct keys of noise, and each place's index among them. The nodes of a row at one
        # depth share a key. A greedy place has the index -1.
        self._noise: tuple[Upload, Upload] | None = None
        if distinct := {key: index for index, key in enumerate(filter(None, dict.fromkeys(keys)))}:
            indices = [distinct[key] if key else -1 for key in keys]
            self._noise = Upload([*distinct], device), Upload(indices, device)

    def __call__(self, logits: Tensor) -> Tensor:
        """Scores from `logits` [places, vocab], which this may overwrite."""
        scores = logits.to(self._device, torch.float32)
        texts = None if self._texts is None else self._texts.ids()
        for stage, columns, places, skips in self._calls:
            index = slice(None) if places is None else places.get()
            selected = scores[index]
            if texts is not None and stage.reads_tokens:
                ids = texts[index, :columns]
            else:
                ids = selected.new_empty((), dtype=torch.long).expand(len(selected), columns)
            if skips is not None:
                read = torch.arange(columns, device=self._device).maximum(skips.get()[:, None])
                ids = ids.gather(1, read)
            if places is None:
                scores = stage.processor(ids, selected)
            else:
                scores[index] = stage.processor(ids, selected)
        if self._noise is None:
            return scores
        first, second = self._noise[0].get().int().chunk(2, 1)
        indices = self._noise[1].get()
        return scores + gumbel(first, second, scores)[indices].masked_fill_(indices[:, None] < 0, 0)

    def tokens(self, logits: Tensor) -> Tensor:
        """The token that each place's sampler would choose."""
        scores = self(logits)
        if self._noise is None:
            return scores.argmax(1)
        return highest(scores).where(self._noise[1].get() >= 0, scores.argmax(1))


def _stage_calls(
    places: list[tuple[Sampler, Path]], lengths: list[int], device: torch.device
) -> list[_StageCall]:
    """As few calls as give every place its processors, in their order."""
    groups: dict[tuple[int, Hashable], list[tuple[int, Stage]]] = defaultdict(list)
    for place, (sampler, _) in enumerate(places):
        for turn, stage in enumerate(sampler.config.stages or ()):
            if (key := stage.key(lengths[place])) is not None:
                groups[turn, key].append((place, stage))
    calls = []
    for turn_and_key in sorted(groups, key=itemgetter(0)):
        members, stages = zip(*groups[turn_and_key], strict=True)
        skips = [stage.skip for stage in stages]
        call = _StageCall(
            stages[0],
            max(lengths[place] for place in members),
            Upload(members, device) if len(members) < len(places) else None,
            Upload(skips, device) if any(skips) else None,
        )
        calls.append(call)
    return calls


class _Texts:
    """Each place's prompt, output and path, joined on the device.

    All prompts, then all outputs, then all paths lie in one row of tokens. A table says, for each
    place, where its three parts end in its text, and how far each lies from there in that row.
    """

    def __init__(self, places: list[tuple[Sampler, Path]], lengths: list[int]) -> None:
        samplers = {id(sampler): sampler for sampler, _ in places}
        self._prompts = [sampler.prompt[0] for sampler in samplers.values()]
        outputs = [sampler.request.output for sampler in samplers.values()]
        pieces = [*outputs, *(path for _, path in places)]
        starts = list(accumulate(map(len, [*self._prompts, *pieces]), initial=0))
        rows = {key: row for row, key in enumerate(samplers)}
        table = []
        for place, ((sampler, path), length) in enumerate(zip(places, lengths, strict=True)):
            row = rows[id(sampler)]
            prompt_end, output_end = sampler.prompt.shape[1], length - len(path)
            output_shift = starts[len(rows) + row] - prompt_end
            path_shift = starts[2 * len(rows) + place] - output_end
            table.append(
                (prompt_end, output_end, length - 1, starts[row], output_shift, path_shift)
            )
        device = self._prompts[0].device
        self._columns = max(lengths)
        self._table = Upload(table, device)
        self._tokens = Upload([token for piece in pieces for token in piece], device)

    def ids(self) -> Tensor:
        """The texts, as [places, columns]. A shorter one repeats its last token."""
        prompt_end, output_end, last, *shifts = self._table.get().chunk(6, 1)
        prompt_shift, output_shift, path_shift = shifts
        columns = torch.arange(self._columns, device=last.device).minimum(last)
        shift = output_shift.where(columns < output_end, path_shift)
        shift = prompt_shift.where(columns < prompt_end, shift)
        return torch.cat([*self._prompts, self._tokens.get()])[columns + shift]


class Draws:
    """The token that each row's sampler would choose after ROOT and after each node."""

    def __init__(self, samplers: dict[Id, Sampler], drafts: dict[Id, Draft]) -> None:
        self._drafts = drafts
        places = [(samplers[id], path) for id, draft in drafts.items() for path in draft.paths()]
        self._scorers = [
            Scorer(places[start : start + _MAX_PLACES])
            for start in range(0, len(places), _MAX_PLACES)
        ]

    def __call__(self, forward: Forward) -> tuple[list[int], Tensor]:
        """Places of `forward`, and their tokens, which mean nothing after logits that hold NaN."""
        places = [
            forward.starts[id] + node
            for id, draft in self._drafts.items()
            for node in range(len(draft) + 1)
        ]
        tokens = []
        for part, scorer in enumerate(self._scorers):
            logits = rows_of(forward.logits, places[part * _MAX_PLACES :][:_MAX_PLACES])
            # Some processors raise on NaN, which a wrong guess alone may have caused.
            tokens.append(scorer.tokens(logits.nan_to_num_(0.0, 0.0, -torch.inf)))
        return places, torch.cat(tokens)
