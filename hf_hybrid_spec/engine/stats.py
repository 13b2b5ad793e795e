"""What one call did, and where its time went."""

import textwrap
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from hf_hybrid_spec.policy.draft import TARGET, Draft, Id

_COUNTS = (
    *("calls", "new_tokens", "reused_tokens"),
    *("target_passes", "drafter_passes", "companion_passes"),
)
_MAX_ADVICE = 16


@dataclass(repr=False)
class GenerationStats:
    """The record of one call, or the sums over many. It prints as a small table."""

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
    runner: str | None = None  # how the target ran: "graphs", "fused", "trees" or "chains"
    reused_tokens: int = 0  # of the prompts, that were found in the prefix cache
    calls: int = 1
    fallbacks: Counter[str] = field(default_factory=Counter)  # calls, by their `fallback_reason`
    advice: list[str] = field(default_factory=list)  # what held the call back, and what to do

    def add(self, other: "GenerationStats", times: int = 1) -> None:
        """Sum what can be summed. The lists would grow for ever."""
        for name in _COUNTS:
            setattr(self, name, getattr(self, name) + times * getattr(other, name))
        for name in "drafted", "accepted", "seconds", "fallbacks":
            for key, value in getattr(other, name).items():
                getattr(self, name)[key] += times * value
        self.fallbacks = +self.fallbacks  # without the reasons whose count has come to 0
        self.runner = other.runner or self.runner
        self.advice = list(dict.fromkeys(self.advice + other.advice))[-_MAX_ADVICE:]

    def __repr__(self) -> str:
        if self.fallback_reason is not None:
            return f"plain decoding: {self.fallback_reason}"
        per_pass = self.new_tokens / max(self.target_passes, 1)
        heading = f"{self.new_tokens} new tokens in {self.target_passes} target passes"
        heading += f" ({per_pass:.2f} a pass)"
        if self.reused_tokens:
            heading += f", {self.reused_tokens} reused"
        if self.calls != 1:
            heading += f", over {self.calls} calls"
        lines = [
            heading,
            f"{'runner':<10}{self.runner or '':>9}",
            f"{'source':<10}{'drafted':>9}{'accepted':>10}",
            *(
                f"{source:<10}{count:>9}{self.accepted[source]:>10}"
                for source, count in self.drafted.most_common()
            ),
            f"{'phase':<10}{'seconds':>9}",
            *(f"{phase:<10}{seconds:>9.3f}" for phase, seconds in self.seconds.items()),
            *(f"{count} ran as plain decoding: {why}" for why, count in self.fallbacks.items()),
            *(
                textwrap.fill(sentence, 88, initial_indent="- ", subsequent_indent="  ")
                for sentence in self.advice
            ),
        ]
        return "\n".join(lines)


class Recorder:
    """Fills in a call's statistics as it goes."""

    def __init__(self) -> None:
        self.stats = GenerationStats()
        self.is_endless = False  # then it keeps only sums, and none of the lists
        self._mark = time.perf_counter()

    def lap(self, phase: str) -> None:
        """Put the time since the last lap down to `phase`."""
        now = time.perf_counter()
        self.stats.seconds[phase] += now - self._mark
        self._mark = now

    def count(self, drafts: dict[Id, Draft]) -> None:
        """Count the drafts of one pass."""
        if not self.is_endless:
            self.stats.pass_widths.append(1 + max(map(len, drafts.values())))
        for draft in drafts.values():
            if draft:
                self.stats.drafted.update(draft.sources)

    def add_row(self, sources: list[str]) -> None:
        """Count a finished row. `sources` says who drafted each of its tokens."""
        if not self.is_endless:
            self.stats.token_sources.append(sources)
        self.stats.new_tokens += len(sources)
        self.stats.accepted.update(source for source in sources if source != TARGET)
