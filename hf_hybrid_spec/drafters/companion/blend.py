"""Revising a row's chances by what the companion thinks of the draft model's choices."""

import numpy as np

from hf_hybrid_spec.drafters.companion.table import Agreement, AgreementTable
from hf_hybrid_spec.policy.estimation.logistic import OnlineLogistic, log_odds
from hf_hybrid_spec.policy.native.structs import Node

_PRIOR = np.array([-0.1, 0.4, 0.85])  # bias, the table, the chance before the companion
_TRUST = np.array([10.0, 15.0, 30.0])

View = tuple[float, float, float]  # of a judged node: S, A, and the chance before them


class CompanionBlend:
    """Blends the table with the chance so far, which knows the drafter's confidence and more."""

    def __init__(self, table: AgreementTable | None = None) -> None:
        self.table = table or AgreementTable()
        self._blend = OnlineLogistic(_PRIOR, _TRUST)

    def chances(self, views: np.ndarray) -> np.ndarray:
        """The revised chance for each row of `views` [n, 3]: S, A and the chance before."""
        return self._blend(self._inputs(views))

    def revise(self, families: list[tuple[list[Node], Agreement]]) -> dict[int, View]:
        """Change the chance of the judged child in each family. Returns their views, by index.

        What that child loses or gains goes to or from its siblings.
        """
        judged = []
        for children, (token, overlap, ratio) in families:
            for child in children:
                if child.token == token:
                    view = overlap, ratio, child.conditional_probability
                    judged.append((child, children, view))
        chances = self.chances(np.array([view for _, _, view in judged]).reshape(-1, 3))
        for (node, children, _), chance in zip(judged, chances.tolist(), strict=True):
            scale = (1 - chance) / max(1 - node.conditional_probability, 1e-6)
            for child in children:
                child.conditional_probability *= scale
            node.conditional_probability = chance
        return {node.index: view for node, _, view in judged}

    def learn(self, outcomes: list[tuple[View, bool]]) -> None:
        """Learn from the judged nodes whose parents were accepted, and whether they were too."""
        if outcomes:
            samples = np.array([(*view, accepted) for view, accepted in outcomes])
            self._blend.update(self._inputs(samples[:, :3]), samples[:, 3])
            self.table.update(samples[:, [0, 1, 3]])

    def _inputs(self, views: np.ndarray) -> np.ndarray:
        table = self.table.chances(views[:, :2])
        return np.stack([np.ones(len(views)), log_odds(table), log_odds(views[:, 2])], 1)
