"""Revising a row's chances by what the companion thinks of the draft model's choices."""

import numpy as np

from hf_hybrid_spec.policy.estimation.agreement import Agreement, AgreementTable
from hf_hybrid_spec.policy.estimation.logistic import OnlineLogistic, log_odds
from hf_hybrid_spec.policy.estimation.node_features import Node

_PRIOR = np.array([-0.1, 0.4, 0.85])  # bias, the table, the chance before the companion
_TRUST = np.array([10.0, 15.0, 30.0])


class CompanionBlend:
    """Blends the table with the chance so far, which knows the drafter's confidence and more."""

    def __init__(self, table: AgreementTable | None = None) -> None:
        self.table = table or AgreementTable()
        self._blend = OnlineLogistic(_PRIOR, _TRUST)

    def chances(self, views: np.ndarray) -> np.ndarray:
        """For [n, 3] of S, A and the chance before."""
        return self._blend(self._inputs(views))

    def revise(self, agreements: dict[Node, Agreement]) -> None:
        """Under each parent, what the judged child loses or gains goes to or from its siblings."""
        families = []
        for parent, (token, overlap, ratio) in agreements.items():
            for child in parent.children or ():
                if child.token == token:
                    child.companion_view = overlap, ratio, child.conditional_probability
                    families.append((child, parent.children or []))
        views = np.array([child.companion_view for child, _ in families]).reshape(-1, 3)
        for (judged, children), chance in zip(families, self.chances(views).tolist(), strict=True):
            scale = (1 - chance) / max(1 - judged.conditional_probability, 1e-6)
            for child in children:
                child.conditional_probability = (
                    chance if child is judged else child.conditional_probability * scale
                )

    def learn(self, nodes: list[Node], accepted: list[bool]) -> None:
        pairs = zip(nodes, accepted, strict=True)
        if rows := [(*node.companion_view, hit) for node, hit in pairs if node.companion_view]:
            samples = np.array(rows)
            self._blend.update(self._inputs(samples[:, :3]), samples[:, 3])
            self.table.update(samples[:, [0, 1, 3]])

    def _inputs(self, views: np.ndarray) -> np.ndarray:
        table = self.table.chances(views[:, :2])
        return np.stack([np.ones(len(views)), log_odds(table), log_odds(views[:, 2])], 1)
