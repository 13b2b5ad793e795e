"""The companion as the policy's `Reviser`, which is all that the policy knows of it."""

from hf_hybrid_spec.drafters.companion.blend import CompanionBlend, View
from hf_hybrid_spec.drafters.companion.model import ModelCompanion
from hf_hybrid_spec.policy.draft import ROOT, Draft, Id
from hf_hybrid_spec.policy.native.structs import Node


class CompanionReviser:
    def __init__(self, companion: ModelCompanion, blend: CompanionBlend) -> None:
        self.model, self._blend = companion, blend
        self._views: dict[Id, dict[int, View]] = {}  # of the nodes last judged, by their index

    def revise(self, drafts: dict[Id, Draft], children: dict[Id, list[list[Node]]]) -> None:
        agreements = self.model.judge(drafts)
        families = [
            (siblings, agreements[id][parent])
            for id in drafts
            for parent, siblings in enumerate(children[id], ROOT)
        ]
        self._views |= dict.fromkeys(drafts, self._blend.revise(families))

    def learn(self, id: Id, children: list[list[Node]], tokens: list[int]) -> None:
        views, outcomes = self._views.pop(id), []
        for siblings, token in zip(children, tokens, strict=False):
            for node in siblings:
                if node.index in views:
                    outcomes.append((views[node.index], node.token == token))
        self._blend.learn(outcomes)
