"""The texts that a head learns from, at four bytes a token, and its vocabulary."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from hf_hybrid_spec.data.traces import Trace

MAX_TOKENS = 2048  # a longer trace keeps its end, which bounds the memory of a step


@dataclass
class Text:
    ids: np.ndarray
    start: int  # the first token that the head is to predict


def texts_of(traces: Iterable[Trace], vocab_size: int, context: int) -> list[Text]:
    """The traces as texts to learn from.

    Prompts teach too, except for an opening that another one shares, such as a system prompt.
    """
    texts = []
    for trace in traces:
        ids = (trace.prompt_ids + trace.output_ids)[-min(MAX_TOKENS, context) :]
        if max(ids) >= vocab_size:
            raise ValueError(
                f"Trace {trace.id} of {trace.workload} holds the token {max(ids)}, which --model "
                "lacks. Record the traces with this model."
            )
        if len(ids) > 2:
            texts.append(Text(np.array(ids, np.int32), max(len(ids) - len(trace.output_ids), 2)))
    before = np.empty(0, np.int32)
    for text in sorted(texts, key=lambda text: text.ids.tobytes()):
        length = min(len(before), text.start)
        shared = int((before[:length] == text.ids[:length]).cumprod().sum())
        text.start = max(shared, 2)
        before = text.ids
    return texts


def digest(texts: list[Text]) -> str:
    whole = hashlib.sha256()
    for text in texts:
        whole.update(f"{len(text.ids)} {text.start}".encode() + text.ids.tobytes())
    return whole.hexdigest()


def draft_vocabulary(texts: list[Text], vocab_size: int, size: int) -> np.ndarray:
    """The commonest tokens, in order of id. Ties go to low ids, which BPE gives to common text."""
    counts = np.zeros(vocab_size, np.int64)
    for text in texts:
        np.add.at(counts, text.ids[text.start :], 1)
    return np.sort(np.argsort(-counts, kind="stable")[:size])
