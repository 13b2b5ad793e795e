"""Showing generate()'s caller whole columns, although rows may run ahead of each other."""

from contextlib import nullcontext
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from hf_hybrid_spec.engine.engine import Engine
from hf_hybrid_spec.engine.reports import Report
from hf_hybrid_spec.engine.sampler import CANNOT_SAMPLE, NO_TOKEN
from hf_hybrid_spec.engine.sequence import Sequence
from hf_hybrid_spec.hf.prepare import stopping_of
from hf_hybrid_spec.hf.processors import is_stateless
from hf_hybrid_spec.hf.returned import returned_columns
from hf_hybrid_spec.policy.draft import Id
from hf_hybrid_spec.target.changes import ChangeWatch
from hf_hybrid_spec.target.prompts import Prompts


def needs_whole_columns(config: Any, processors: Any, is_watched: bool) -> bool:
    """Whether something must see all rows' logits at each position together.

    `is_watched` says that a stopping criterion or the user's code runs after each column. It may
    read the scores so far, or end a row that has run ahead.
    """
    returned = config.return_dict_in_generate and (config.output_scores or config.output_logits)
    return bool(returned and is_watched) or not all(map(is_stateless, processors))


class Columns:
    """The `RowGroup` of a generate() call.

    Streamers, processors and stopping criteria get just the calls that plain decoding makes.
    What a row wrote beyond the place where a criterion stops it is thrown away.
    """

    def __init__(
        self,
        sequences: list[Sequence],
        prompts: Prompts,
        processors: Any,
        criteria: Any,
        streamer: Any,
        watch: ChangeWatch | None,
    ) -> None:
        """`watch` is there if any of the processors, criteria or streamer is the user's code."""
        config = prompts.config
        self.watch = watch
        self.runs_users_code = watch is not None
        self.has_model_changed = False  # once it has, the session's passes no longer hold
        self._prompt, self._sequences = prompts.ids, sequences
        self._processors, self._streamer = processors, streamer
        # The sequences check their length and their EOS for themselves.
        self._criteria = stopping_of(prompts, criteria)[1].criteria
        returns = config.return_dict_in_generate
        self.scores: tuple[Tensor, ...] | None = () if returns and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if returns and config.output_logits else None
        self.done = False
        is_watched = self._criteria is not None or watch is not None
        self.needs_logits = needs_whole_columns(config, processors, is_watched)
        # Unless columns are needed as they come, each row keeps its own part of them.
        wants_scores, wants_logits = self.scores is not None, self.logits is not None
        self.is_owed_columns = (wants_scores or wants_logits) and not self.needs_logits
        if self.is_owed_columns:
            for sequence in sequences:
                sequence.report = Report(wants_logits=wants_logits, wants_scores=wants_scores)
        self.is_argmax = not (processors or self.needs_logits)
        # Without an EOS to pad after, a row that a criterion stops writes on until all stop.
        self._pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        self._stopped = set[Id]()
        self._count = 0  # of the columns that the caller has seen
        # Whether the caller sees no column before the end.
        self._is_unseen = self._criteria is None and streamer is None and watch is None

    def begin(self) -> None:
        if self.watch is not None:
            self.watch.settle()

    def process(self, logits: Tensor) -> Tensor | None:
        """Rows only part ways where `needs_whole_columns` allows it."""
        requests, prompt = [row.request for row in self._sequences], self._prompt
        if len(logits) < len(requests) or len({request.generated for request in requests}) > 1:
            return None
        scores = raw = logits.to(prompt.device, torch.float32)
        if self._processors:
            ids = self._ids([request.output for request in requests])
            with self.watch or nullcontext():
                scores = self._processors(ids, raw)
        if self.scores is not None and self.needs_logits:
            self.scores += (scores,)
        if self.logits is not None and self.needs_logits:
            self.logits += (raw,)
        return scores

    def gather(self, engine: Engine) -> None:
        """Once the rows are done, make the columns of scores or logits that are still owed."""
        engine.pad(self._count)
        scores, logits = returned_columns(self._sequences, self.sequences(), self._processors)
        self.scores = None if self.scores is None else scores
        self.logits = None if self.logits is None else logits

    def advance(self) -> bool:
        """Show the caller each column that no row is still working on."""
        if self._is_unseen:
            self.done = all(row.finished for row in self._sequences)
            if self.done:
                self._count = max(row.end for row in self._sequences)
            return True
        while not (self.done or self.has_model_changed) and self._is_next_column_whole():
            with self.watch or nullcontext():
                self._show_column()
            if self.watch is not None and not self.done:
                self.has_model_changed = self.watch.has_changed()
        return not self.has_model_changed

    def rewind(self) -> None:
        """Take back what rows wrote beyond the columns that the caller has seen."""
        self.watch = None
        for sequence in self._sequences:
            sequence.rewind(self._count)
            while sequence.request.generated < self._count:
                sequence.append(sequence.stopping.pad)

    def extend(self, logits: Tensor) -> None:
        """After `rewind`, add the column that these logits [rows, vocab] choose."""
        scores = self.process(logits.clone())
        assert scores is not None
        for sequence, row_scores in zip(self._sequences, scores, strict=True):
            token = int(sequence.sampler.draw(row_scores))
            if token == NO_TOKEN:
                raise RuntimeError(CANNOT_SAMPLE)
            sequence.append(token)
        self._show_column()

    def _is_next_column_whole(self) -> bool:
        return all(row.request.generated > self._count or row.finished for row in self._sequences)

    def _show_column(self) -> None:
        sequences = self._sequences
        self._count += 1
        if self._criteria is not None:
            fired = self._criteria(self.sequences(), self.scores).tolist()
            for sequence in compress(sequences, fired):
                self._stopped.add(sequence.id)
                if self._pads:
                    sequence.stop(self._count)
        if self._streamer is not None:
            self._streamer.put(torch.tensor([self._token(sequence) for sequence in sequences]))
        self.done = all(row.end <= self._count or row.id in self._stopped for row in sequences)
        if self.done:
            for sequence in sequences:
                sequence.stop(self._count)

    def outputs(self) -> list[list[int]]:
        """Each row's columns so far, with its padding."""
        outputs = []
        for sequence in self._sequences:
            tokens = sequence.output[: self._count]
            outputs.append(tokens + [sequence.stopping.pad] * (self._count - len(tokens)))
        return outputs

    def sequences(self) -> Tensor:
        return self._ids(self.outputs())

    def _token(self, row: Sequence) -> int:
        """A row's token in the last column that has been shown."""
        place = row.request.prompt_length + self._count - 1
        return row.request.tokens[place] if self._count <= row.end else row.stopping.pad

    def _ids(self, outputs: list[list[int]]) -> Tensor:
        prompt = self._prompt
        return torch.cat([prompt, torch.tensor(outputs, dtype=torch.long, device=prompt.device)], 1)
