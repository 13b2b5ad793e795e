"""Whether a pass of the draft model, or of a reviser, is expected to pay, and how deep."""

DRAFTER_PRIOR_GAIN = 0.6  # tokens, from a pass that looks at every place where a draft could fail
SELF_PRIOR_GAIN = 1.2  # the 4-bit copy is nearly always right, and the caches guess on after it
REVISER_PRIOR_GAIN = 0.15  # tokens, from spending the slots better, for each token of the plan
_LEARNING = 0.08
_FORGETTING = 0.002  # a drafter that is being skipped is tried again now and then
LEVELS = (1, 2, 3, 4, 6, 8)  # of a draft that is made in one pass; each has graphs of its own
_FIRST_LEVELS = 4
_STEPS_AT_A_DEPTH = 8
_NEXT_LEVEL = 0.6  # about what a level adds, over what the one before it does


class DrafterGate:
    """What the passes of one draft model have added to the drafts for one target.

    `turn` counts its passes within a step. `miss` is the chance, summed over rows, that the target
    would leave the draft at a node that the pass looks at: only there can the pass help. For a
    reviser it is the plan's expected tokens.
    """

    def __init__(self, prior_gain: float = DRAFTER_PRIOR_GAIN) -> None:
        self._prior_gain = prior_gain
        self.yields = [prior_gain] * 2  # of the first pass of a step, and of the later ones

    def pays(self, turn: int, miss: float, price: float) -> bool:
        """`price` is the tokens that the pass's time would otherwise buy."""
        index = min(turn, 1)
        if self.yields[index] * miss > price:
            return True
        self.yields[index] += _FORGETTING * max(self._prior_gain - self.yields[index], 0)
        return False

    def observe(self, turn: int, miss: float, gained: float) -> None:
        index = min(turn, 1)
        self.yields[index] += _LEARNING * (gained - self.yields[index] * miss) / max(miss, 1)


class DepthGate:
    """How many levels a drafter should make, where it makes all of them in one pass."""

    def __init__(self) -> None:
        self.levels = _FIRST_LEVELS
        self._steps, self._gained, self._paid = 0, 0.0, 0.0

    def observe(self, gained: float, price: float) -> None:
        """What a step expects of its last level, and the tokens that a level's time would buy."""
        self._steps += 1
        self._gained += gained
        self._paid += price
        if self._steps < _STEPS_AT_A_DEPTH:
            return
        index = LEVELS.index(self.levels)
        if self._gained < self._paid:
            self.levels = LEVELS[max(index - 1, 0)]
        elif _NEXT_LEVEL * self._gained > self._paid:
            self.levels = LEVELS[min(index + 1, len(LEVELS) - 1)]
        self._steps, self._gained, self._paid = 0, 0.0, 0.0
