"""What a server's client or a bulk job's row asks for, and the task that answers it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from hf_hybrid_spec.hf.batcher import Task
from hf_hybrid_spec.hf.constraint import Constraint, new_matcher, read_vocabulary
from hf_hybrid_spec.hf.plain import eos_ids
from hf_hybrid_spec.hf.prediction import encode
from hf_hybrid_spec.hf.text import special_tokens_of
from hf_hybrid_spec.target.model import position_limit

WARPERS = ("temperature", "top_p", "top_k", "min_p")
_COLDEST = 1e-5  # a lower temperature is greedy


class RequestError(ValueError):
    """A fault of the request, in the field with this name."""

    def __init__(self, name: str | None, reason: str, code: str | None = None) -> None:
        super().__init__(f"`{name}`: {reason}" if name else reason)
        self.field, self.reason_code = name, code


@contextmanager
def blaming(name: str | None) -> Iterator[None]:
    """For code that reads a field in which a client may have put anything."""
    try:
        yield
    except RequestError:
        raise
    except (ValueError, OSError) as error:
        raise RequestError(name, f"{error!s:.500}") from error
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        raise RequestError(name, f"it is malformed ({error!r:.200})") from error


@dataclass(frozen=True)
class Request:
    """One answer. The model's own generation config settles whatever this leaves open."""

    ids: list[int]
    budget: int  # the most new tokens, which the context may lower
    settings: dict[str, Any] = field(default_factory=dict)  # as a GenerationConfig names them
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    grammar: str | None = None  # in Lark's syntax
    prediction: Sequence[str | list[int]] = ()
    media: dict[str, Any] = field(default_factory=dict)
    seed: int | None = None
    salt: str | None = None


def sampling_settings(warpers: dict[str, Any], samples: bool, checkpoint: Any) -> dict[str, Any]:
    """Transformers' settings for a request's `temperature`, `top_p`, `top_k` and `min_p`."""
    if not samples or warpers.get("temperature", 1) < _COLDEST:
        return {"do_sample": False}
    top_k = max(warpers.get("top_k", checkpoint.top_k or 0), 0)  # Transformers would take 50
    return warpers | {"do_sample": True, "top_k": top_k}


class TaskMaker:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._tokenizer, self.context = tokenizer, position_limit(model.config)
        self.eos = eos_ids(model.generation_config)
        self.vocab_size = model.config.get_text_config(decoder=True).vocab_size
        # A grammar must allow the token with which a chat model ends its turn.
        self._ends = sorted(self.eos | {tokenizer.eos_token_id} - {None})
        self.special_tokens = special_tokens_of(tokenizer)
        self._matcher = lru_cache(8)(lambda grammar: new_matcher(self.vocabulary, grammar))

    @cached_property
    def vocabulary(self) -> Any:
        return read_vocabulary(self._tokenizer, self.vocab_size, self._ends)

    def __call__(self, request: Request, key: Any = None) -> Task:
        task = Task(key, request.ids, min(request.budget, self.context - len(request.ids)))
        task.prediction = encode(request.prediction, self._tokenizer)
        task.settings, task.media = dict(request.settings), request.media
        task.seed, task.salt = request.seed, request.salt
        if request.logit_bias:
            self.check_tokens("logit_bias", [*request.logit_bias])
            biases = task.settings["sequence_bias"] = dict(task.settings.get("sequence_bias", {}))
            for token, bias in request.logit_bias.items():
                biases[token,] = biases.get((token,), 0.0) + bias
        if request.presence_penalty or request.frequency_penalty:
            task.processors.append(Penalties(request.presence_penalty, request.frequency_penalty))
        if request.grammar is not None:
            if not self._ends:
                raise ValueError("this model has no token with which to end an answer")
            task.processors.append(Constraint(self._matcher(request.grammar)))
            # `min_new_tokens` wins over a checkpoint's `min_length`, which would forbid the end.
            ends = sorted({*self._ends, *self.eos_under(task.settings)})
            task.settings |= {"eos_token_id": ends, "min_new_tokens": 0}
        return task

    def eos_under(self, settings: dict[str, Any]) -> set[int]:
        given = settings.get("eos_token_id")
        return self.eos if given is None else set(torch.as_tensor(given).flatten().tolist())

    def check_tokens(self, name: str, tokens: Iterable[int]) -> None:
        if not all(0 <= token < self.vocab_size for token in tokens):
            raise RequestError(name, f"token ids run from 0 to {self.vocab_size - 1}")


@dataclass
class Penalties:
    """OpenAI's, for one row. They count the tokens of the answer, and not those of the prompt."""

    presence: float
    frequency: float
    start: float = math.inf  # the prompt's length, which the first call shows

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        self.start = start = int(min(self.start, ids.shape[1]))
        counts = ids[0, start:].bincount(minlength=scores.shape[1])
        return scores - (self.frequency * counts + self.presence * (counts > 0))
