"""What one call did, and where its time went."""

import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from hf_hybrid_spec.policy.draft import TARGET, Draft


@dataclass(repr=False)
class GenerationStats:
    """The record of one call. It prints as a small table."""

    new_tokens: int = 0  # over all rows, without padding
    target_passes: int = 0  # the prefill counts as one
    drafter_passes: int = 0
    companion_passes: int = 0
    drafted: Counter[str] = field(default_factory=Counter)  # verified tokens, by source
    accepted: Counter[str] = field(default_factory=Counter)
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # by phase
    pass_widths: list[int] = field(default_factory=list)  # tokens a row, after the prefill
    token_sources: list[list[str]] = field(default_factory=list)  # [row][new token]
    fallback_reason: str | None = None  # why the call ran as plain decoding

    def __post_init__(self) -> None:
        self._mark = time.perf_counter()

    def __repr__(self) -> str:
        if self.fallback_reason is not None:
            return f"plain decoding: {self.fallback_reason}"
        per_pass = self.new_tokens / max(self.target_passes, 1)
        lines = [
            f"{self.new_tokens} new tokens in {self.target_passes} target passes "
            f"({per_pass:.2f} a pass)",
            f"{'source':<10}{'drafted':>9}{'accepted':>10}",
            *(
                f"{s:<10}{count:>9}{self.accepted[s]:>10}"
                for s, count in self.drafted.most_common()
            ),
            f"{'phase':<10}{'seconds':>9}",
            *(f"{phase:<10}{seconds:>9.3f}" for phase, seconds in self.seconds.items()),
        ]
        return "\n".join(lines)

    def _lap(self, phase: str) -> None:
        """Put the time since the last lap down to `phase`."""
        now = time.perf_counter()
        self.seconds[phase] += now - self._mark
        self._mark = now

    def _count(self, drafts: dict[int, Draft]) -> None:
        self.pass_widths.append(1 + max(map(len, drafts.values())))
        for draft in drafts.values():
            self.drafted.update(draft.sources)

    def _close(self, token_sources: list[list[str]]) -> None:
        self.token_sources = token_sources
        self.new_tokens = sum(map(len, token_sources))
        self.accepted.update(source for row in token_sources for source in row if source != TARGET)
