"""What trimming does to real five-token drafts, and a simulation of large batches on a GPU.

The draft model and the companion run for real; recorded greedy outputs stand in for the target.
Tables and blends are fitted on --train, and every figure is from --test.
"""

import argparse
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from transformers import AutoModelForCausalLM

from hf_hybrid_spec.backends.needs import Needs
from hf_hybrid_spec.data.traces import Trace, read_traces
from hf_hybrid_spec.drafters.companion.model import ModelCompanion
from hf_hybrid_spec.drafters.companion.table import AgreementTable
from hf_hybrid_spec.drafters.draft_model import ModelDrafter
from hf_hybrid_spec.drafters.kind import Pairing
from hf_hybrid_spec.engine.sampler import Sampler, SamplingConfig
from hf_hybrid_spec.engine.sequence import Sequence, Stopping
from hf_hybrid_spec.policy.draft import Draft
from hf_hybrid_spec.policy.estimation.logistic import log_odds
from hf_hybrid_spec.policy.request import Request

LENGTH, RIDGE, SMALL = 5, 150, 135 / 1710
OVERLAP, RATIO, CONFIDENCE, ACCEPTED = range(4)
CONFIDENT, COMPANION = "drafter's confidence", "companion"


def record_drafts(traces: list[Trace], models: list[ModelDrafter]) -> np.ndarray:
    """[drafts, LENGTH, 4], as fixed five-token speculation would meet them."""
    drafter, judge = models
    companion, found, requests = ModelCompanion(drafter, judge), [], []
    for row, trace in enumerate(traces):
        requests.append(
            request := Request(row, trace.prompt_ids, len(trace.output_ids) - LENGTH, None)
        )
        request.tokens += trace.output_ids[:1]
        sampler = Sampler(request, torch.tensor([trace.prompt_ids]), SamplingConfig())
        for model in drafter, judge:
            model.add(Sequence(request, sampler, Stopping()))
    while ahead := {
        row: rest
        for row, trace in enumerate(traces)
        if len(rest := trace.output_ids[requests[row].generated :]) > LENGTH
    }:
        chains: dict[int, list[int]] = {row: [] for row in ahead}
        confidences: dict[int, list[float]] = {row: [] for row in ahead}
        for model in drafter, judge:
            for row in model.sequences.keys() - ahead.keys():
                model.remove(row)
        for depth in range(LENGTH):
            drafts = {row: Draft.chain(chain) for row, chain in chains.items()}
            for row, tops in drafter.evaluate(drafts).items():
                token, confidence = next(iter(tops[depth - 1].items()))
                chains[row].append(token)
                confidences[row].append(confidence)
        for row, views in companion.judge(drafts).items():
            accepted = len(Draft.chain(chains[row]).follow(ahead[row]))
            found.append(
                [(*views[d - 1][1:], confidences[row][d], d < accepted) for d in range(LENGTH)]
            )
            requests[row].tokens += ahead[row][: accepted + 1]
    for model in models:
        for row in list(model.sequences):
            model.remove(row)
    return np.array(found)


def chances(train: np.ndarray, test: np.ndarray) -> dict[str, np.ndarray]:
    """By way of trimming, each test token's chance of acceptance: [drafts, LENGTH]."""
    known = train[np.arange(LENGTH) <= train[:, :, ACCEPTED].sum(1, keepdims=True)]
    table = AgreementTable(known[:, [OVERLAP, RATIO, ACCEPTED]])

    def inputs(rows: np.ndarray) -> np.ndarray:
        return log_odds(np.stack([rows[:, CONFIDENCE], table.chances(rows[:, :2])], 1))

    result = {}
    for name, columns in {CONFIDENT: [0], "S and A alone": [1], COMPANION: [0, 1]}.items():
        fit = LogisticRegression().fit(inputs(known)[:, columns], known[:, ACCEPTED])
        steps = fit.predict_proba(inputs(test.reshape(-1, 4))[:, columns])[:, 1]
        result[name] = steps.reshape(-1, LENGTH).cumprod(1)
    return result


def roofline(tokens: Any) -> Any:
    """A pass is bound by memory up to RIDGE tokens, and by compute from there."""
    return np.maximum(1, tokens / RIDGE)


def simulate(
    test: np.ndarray, estimates: np.ndarray | None, batch: int, judged: bool
) -> np.ndarray:
    """Tokens emitted, tokens verified and time, over batches drawn from the test drafts."""
    rng, total = np.random.default_rng(0), np.zeros(3)
    small = SMALL * (LENGTH * roofline(batch) + judged * roofline(batch * LENGTH))
    for _ in range(500):
        rows = rng.choice(len(test), batch)
        taken = np.arange(batch * LENGTH)
        if estimates is not None:
            order = np.argsort(-estimates[rows].ravel(), kind="stable")
            expected = batch + estimates[rows].ravel()[order].cumsum()
            taken = order[: 1 + np.argmax(expected / (roofline(batch + 1 + taken) + small))]
        accepted = test[rows, :, ACCEPTED].ravel()[taken].sum()
        total += batch + accepted, batch + len(taken), roofline(batch + len(taken)) + small
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in "--assistant", "--companion":
        parser.add_argument(flag, required=True)
    for flag in "--train", "--test":
        parser.add_argument(flag, type=Path, nargs="+", required=True)
    arguments = parser.parse_args()
    with torch.no_grad(), ExitStack() as stack:
        pairing = Pairing("model", None, Needs(fast=True, is_target=False, batch=True), stack)
        models = [
            ModelDrafter(AutoModelForCausalLM.from_pretrained(name, dtype="float32"), pairing)
            for name in (arguments.assistant, arguments.companion)
        ]
        train, test = (
            record_drafts(list(read_traces(paths)), models)
            for paths in (arguments.train, arguments.test)
        )
    ways, accepted = chances(train, test), test[:, :, ACCEPTED].ravel()
    print(f"{len(test)} drafts, of whose {len(accepted)} tokens {accepted.sum():.0f} are accepted.")
    print("Accepted when verifying 25%, 50% and 75% of them:")
    for name, estimates in ways.items():
        kept = accepted[np.argsort(-estimates.ravel(), kind="stable")].cumsum()
        print(f"  {name}:", *(f"{kept[len(kept) * part // 4 - 1]:.0f}" for part in (1, 2, 3)))
    for batch in 32, 64:
        print(f"Simulated, batch {batch}: speed over plain, over fixed; verified a token")
        fixed = simulate(test, None, batch, judged=False)
        for name in "fixed", CONFIDENT, COMPANION:
            emitted, verified, time = simulate(test, ways.get(name), batch, name == COMPANION)
            speeds = (
                emitted / time / base for base in (batch / roofline(batch), fixed[0] / fixed[2])
            )
            print(f"  {name}:", *(f"{figure:.2f}" for figure in (*speeds, verified / emitted)))


if __name__ == "__main__":
    main()
