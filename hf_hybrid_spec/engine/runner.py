"""The contract between the decode loop and a model with its KV cache."""

from typing import Protocol

from torch import Tensor

from hf_hybrid_spec.policy.draft import Draft

FEED_TOKENS = 256  # the most tokens a row that one catching-up pass takes


class Runner(Protocol):
    """Runs drafts on top of a cache, and keeps the part of them that turned out right."""

    trees: bool  # if not, feeds are chains and all rows keep equally many tokens
    rows: list[int]  # the rows still in the cache, in the order of the logits

    def room(self, row: int) -> int:
        """How many more tokens fit under the model's position limit."""

    def run(self, feeds: dict[int, Draft], last: int) -> Tensor:
        """Logits [rows, last, vocab] after the last nodes; short feeds are padded on the right."""

    def keep(self, paths: dict[int, list[int]]) -> None:
        """Keep these nodes of the last run, and forget the others."""

    def retain(self, rows: list[int]) -> None:
        """Rows other than these will not be fed again."""

    def shorten(self, row: int, count: int) -> None:
        """Forget a row's last `count` tokens. Only rows that advance independently need it."""

    def close(self, wanted: bool) -> None:
        """If the cache is `wanted`, leave it as plain decoding would have."""


def feed(runner: Runner, tokens: dict[int, list[int]]) -> None:
    """Put known tokens into the cache."""
    for start in range(0, max(map(len, tokens.values()), default=0), FEED_TOKENS):
        chains = {row: Draft.chain(ids[start : start + FEED_TOKENS]) for row, ids in tokens.items()}
        runner.run(chains, last=1)
        runner.keep({row: list(range(len(chain))) for row, chain in chains.items()})
