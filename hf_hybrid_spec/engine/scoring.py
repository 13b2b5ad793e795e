"""Processors and noise, for all the nodes of a pass at once."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import accumulate
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_hybrid_spec.engine.sampler import MASK_STAGE, NO_TOKEN, Sampler, Stage, gumbel, highest
from hf_hybrid_spec.engine.transfer import Upload
from hf_hybrid_spec.policy.draft import Path


class _StageCall(NamedTuple):
    """One call of a processor, for all the places that can share it."""

    stage: Stage
    columns: int  # of the longest text
    places: Upload | None  # None: all
    skips: Upload | None  # each place's `Stage.skip`, unless all are 0
    masks: Upload | None  # each place's, for the `MASK_STAGE`


class Scorer:
    """`Sampler.preview` for many places. Make it before the pass, whose upload it then shares.

    A place is a row's sampler, with a path of drafted tokens after the row's text.
    """

    def __init__(
        self, places: list[tuple[Sampler, Path]], masks: Sequence[np.ndarray | None] = ()
    ) -> None:
        """With `masks`, a place that has a `Masker` gets only the tokens that its mask allows."""
        self._device = device = places[0][0].prompt.device
        lengths, keys = [], []
        for sampler, path in places:
            position = sampler.request.generated + len(path)
            lengths.append(sampler.prompt.shape[1] + position)
            keys.append(None if sampler.noise is None else sampler.noise.key(position))
        self._calls = _stage_calls(places, lengths, masks, device)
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
        scores = self.without_noise(logits)
        if self._noise is None:
            return scores
        first, second = self._noise[0].get().int().chunk(2, 1)
        indices = self._noise[1].get()
        return scores + gumbel(first, second, scores)[indices].masked_fill_(indices[:, None] < 0, 0)

    def without_noise(self, logits: Tensor) -> Tensor:
        scores = logits.to(self._device, torch.float32)
        texts = None if self._texts is None else self._texts.ids()
        for stage, columns, places, skips, masks in self._calls:
            index = slice(None) if places is None else places.get()
            selected = scores[index]
            if masks is not None:
                ids = masks.get().view(torch.uint8)
            elif self._texts is not None and stage.reads_only_answer:
                ids = self._texts.answers(texts)[index]
            elif texts is not None and stage.reads_tokens:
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
        return scores

    def tokens(self, logits: Tensor) -> Tensor:
        """The token that each place's sampler would choose."""
        scores = self(logits)
        if self._noise is None:
            return scores.argmax(1)
        return highest(scores).where(self._noise[1].get() >= 0, scores.argmax(1))


def _stage_calls(
    places: list[tuple[Sampler, Path]],
    lengths: list[int],
    masks: Sequence[np.ndarray | None],
    device: torch.device,
) -> list[_StageCall]:
    """As few calls as give every place its processors, in their order."""
    groups: dict[tuple[int, Hashable], list[tuple[int, Stage]]] = defaultdict(list)
    for place, (sampler, _) in enumerate(places):
        stages = sampler.config.all_stages if masks else sampler.config.stages
        for turn, stage in enumerate(stages or ()):
            if (key := stage.key(lengths[place])) is not None:
                groups[turn, key].append((place, stage))
    calls = []
    for turn_and_key in sorted(groups, key=itemgetter(0)):
        members = [place for place, _ in groups[turn_and_key]]
        skips = [stage.skip for _, stage in groups[turn_and_key]]
        stage = groups[turn_and_key][0][1]
        call = _StageCall(
            stage,
            max(lengths[place] for place in members),
            Upload(members, device) if len(members) < len(places) else None,
            Upload(skips, device) if any(skips) else None,
            Upload([masks[place] for place in members], device) if stage is MASK_STAGE else None,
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

    def answers(self, ids: Any) -> Tensor:
        """The texts' `ids`, with NO_TOKEN in place of the prompts and the padding."""
        prompt_end, _, last, *_ = self._table.get().chunk(6, 1)
        columns = torch.arange(self._columns, device=last.device)
        return ids.masked_fill((columns < prompt_end) | (columns > last), NO_TOKEN)
