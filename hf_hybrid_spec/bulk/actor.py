"""The class that users give to Ray Data's `map_batches`. It does not itself need Ray."""

import os
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from hf_hybrid_spec.backends.cpu.loading import load_decoder_only
from hf_hybrid_spec.bulk.answering import Answer, Answerer
from hf_hybrid_spec.bulk.settings import checked_temperature
from hf_hybrid_spec.data.fields import FIELDS, OTHER_FIELDS, RESPONSE_FIELDS
from hf_hybrid_spec.data.messages import parsed
from hf_hybrid_spec.data.parquet import plain
from hf_hybrid_spec.data.prompts import Prompt, parse_prompt
from hf_hybrid_spec.data.tables import column_name
from hf_hybrid_spec.drafters.auto import AUTO
from hf_hybrid_spec.drafters.companion.quantized import QUANTIZED
from hf_hybrid_spec.drafters.loading import load_drafter
from hf_hybrid_spec.generator.generator import HybridCandidateGenerator
from hf_hybrid_spec.hf.constraint import answer_rule
from hf_hybrid_spec.policy.sources.history import History
from hf_hybrid_spec.storage.files import PathLike
from hf_hybrid_spec.target.loading import load_tokenizer


class GenerateActor:
    """Loads a model once, keeps its history, and answers batches of columns.

    Args:
        model: The target's Hub id or folder.
        field: The column with the prompts. The other columns then mean nothing. By default all
            are read as in a prompt file.
        max_new_tokens: The most tokens in an answer. A column of this name may lower it.
        temperature: 0 is greedy.
        schema: A JSON schema that answers must match. A `response_format` column overrides it.
        dtype: By default the model's own; on a CPU, float32 if the fused decoder cannot run it.
        device: By default an accelerator, if the actor has one.
        options: For `HybridCandidateGenerator`. Here `history` may also be a saved history's path.
    """

    def __init__(
        self,
        model: PathLike,
        *,
        field: str | None = None,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        schema: dict[str, Any] | None = None,
        dtype: str | None = None,
        device: str | None = None,
        **options: Any,
    ) -> None:
        if max_new_tokens is not None and (type(max_new_tokens) is not int or max_new_tokens < 1):
            raise ValueError(f"`max_new_tokens` must be 1 or more, not {max_new_tokens!r}.")
        temperature = checked_temperature(temperature)
        if schema is not None:
            schema = parsed(schema)
            answer_rule(schema)  # so that a bad one is refused before the model is loaded
        tokenizer = load_tokenizer(os.fspath(model), "`model`")
        if isinstance(options.get("history"), str | os.PathLike):
            options["history"] = History.load(options["history"], tokenizer)
        for name in "assistant_model", "companion_model":
            value = options.get(name)
            if isinstance(value, str | os.PathLike) and value not in (QUANTIZED, AUTO):
                options[name] = load_drafter(os.fspath(value), f"`{name}`", dtype, device)
        generator = HybridCandidateGenerator(**{"tokenizer": tokenizer} | options)
        target = load_decoder_only(os.fspath(model), "`model`", dtype, device)
        self._answerer = Answerer(target, tokenizer, generator, max_new_tokens, temperature, schema)
        self._columns = FIELDS if field is None else (column_name(field),)

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """The batch's columns, with those of an output row; its `text` is `generated_text`."""
        wanted = (
            (*FIELDS, *OTHER_FIELDS, *RESPONSE_FIELDS) if self._columns == FIELDS else self._columns
        )
        read = {name: list(cells) for name, cells in batch.items() if column_name(name) in wanted}
        if set(map(column_name, read)).isdisjoint((*self._columns, "body")):
            raise ValueError(f"No column of {list(batch)} holds prompts; name one with `field`.")
        rows = [dict(zip(read, cells, strict=True)) for cells in zip(*read.values(), strict=True)]
        parsed_rows = [self._parse(row) for row in rows]
        ended = self._answerer(row for row in parsed_rows if isinstance(row, Prompt))
        done = (answer for pairs in ended for _, answer in pairs)
        answers = [next(done) if isinstance(row, Prompt) else row for row in parsed_rows]
        columns = {
            field.name: np.array(
                [getattr(answer, field.name) for answer in answers],
                int if field.type is int else object,
            )
            for field in fields(Answer)
            if field.type in (int, str)
        }
        return {**batch, "generated_text": columns.pop("text"), **columns}

    def _parse(self, row: dict[str, Any]) -> Prompt | Answer:
        """The row's prompt or, if it cannot be read, an answer that says why."""
        try:
            return parse_prompt(plain(row), self._columns)
        except (ValueError, TypeError) as error:
            return Answer(error=str(error))
