"""generate() with and without a generator, on a tiny model of every type: `make test-models`.

Arguments limit it to some types. It fails on a wrong output or a crash, and on a fallback that
docs/compatibility.md does not list. Each type runs as on a CPU, and then as on a GPU under the
interpreter. `SWEEP=cpu` or `SWEEP=gpu` picks one of the two.
"""

import os
import sys
import traceback
import warnings
from collections import Counter
from multiprocessing import Pool
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import transformers

from hf_hybrid_spec import HybridCandidateGenerator
from hf_hybrid_spec.machine.interpreting import SWITCH
from tests.zoo import building, inputs

NEW_TOKENS = 24  # with the shortest prompt, these go past every window
LEAST_ON_GRAPHS = 100
WRONG, CRASH, IDLE, FALLBACK, FASTER, UNBUILT = KINDS = (
    *("wrong", "crash", "no draft accepted", "fallback", "accelerated", "not built"),
)  # the worst first
FAULTS = WRONG, CRASH, IDLE
DOCS = Path(__file__).parents[2] / "docs" / "compatibility.md"


class Verdict(NamedTuple):
    kind: str
    detail: str = ""
    saw_image: bool = False
    runners: frozenset[str] = frozenset()  # of all the calls of a type


def compare(model, given):
    """Drafts go astray at first, and are right in the second call. Plain's errors are raised."""

    def generate(**options):
        torch.manual_seed(0)
        return model.generate(**given, max_new_tokens=NEW_TOKENS, do_sample=False, **options)

    plain, generator = generate(), HybridCandidateGenerator(cost={1: 1.0, 64: 1.2})
    for period in (5, 7):
        astray = plain.flatten(0, -2)[:, -NEW_TOKENS:].clone()
        astray[:, period - 1 :: period] = period
        generator.history.warm(astray)
    for _ in range(2):
        try:
            ours = generate(candidate_generator=generator)
        except Exception:
            return Verdict(CRASH, traceback.format_exc(-5))
        if not ours.equal(plain):
            return Verdict(WRONG, f"{ours[:, -NEW_TOKENS:]}\n{plain[:, -NEW_TOKENS:]}")
        if reason := generator.last_stats.fallback_reason:
            return Verdict(FALLBACK, reason)
    stats = generator.last_stats
    lacks_kernels = any("plain PyTorch" in sentence for sentence in stats.advice)
    runner = f"{stats.runner}, without our kernels" if lacks_kernels else stats.runner
    return Verdict(FASTER if stats.accepted.total() else IDLE, runner)


def check(task, kind):
    """One row and a padded batch, of text and with images."""
    verdicts = []
    try:
        model = building.build(task, kind)
    except Exception as error:
        return Verdict(UNBUILT, f"{error!r:.150}")
    takes_images = task == "image" and model.main_input_name != "pixel_values"
    for make in (inputs.text_or_speech, inputs.with_images)[: 1 + takes_images]:
        for lengths in ((11,), (5, 13)):
            try:
                given = make(model, *lengths)
                verdict = compare(model, given) if given else Verdict(UNBUILT, "no image fits")
            except Exception as error:
                verdict = Verdict(UNBUILT, f"{error!r:.150}")
            verdicts.append(verdict._replace(saw_image=make is inputs.with_images))
    worst = min(verdicts, key=lambda verdict: KINDS.index(verdict.kind))
    ran = [verdict for verdict in verdicts if verdict.kind != UNBUILT]
    return worst._replace(
        saw_image=any(verdict.saw_image for verdict in ran),
        runners=frozenset(verdict.detail for verdict in ran if not verdict.saw_image),
    )


def _quietly(case):
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    return *case, check(*case)


def sweep(cases, runner):
    """Returns the types that failed, and those whose text always ran in this `runner`."""
    counts, images, failed, in_runner = Counter(), 0, [], set()
    with Pool(int(os.environ.get("JOBS", 2)), maxtasksperchild=50) as pool:
        for task, kind, verdict in pool.imap(_quietly, cases):
            print(task, kind + " + image" * verdict.saw_image, *verdict[:2], sep=": ", flush=True)
            counts[verdict.kind] += 1
            images += verdict.saw_image
            if verdict.runners == {runner}:
                in_runner.add(kind)
            is_unlisted = verdict.kind == FALLBACK and f"`{kind}`" not in DOCS.read_text()
            if verdict.kind in FAULTS or is_unlisted:
                failed.append(kind)
    print(*(f"{counts[kind]} {kind}" for kind in KINDS), f"{images} with an image", sep=", ")
    print(f"{len(in_runner)} types on {runner}:", *sorted(in_runner))
    return failed, in_runner


def main():
    named, chosen = sys.argv[1:], os.environ.get("SWEEP")
    cases = [case for case in building.all_types() if case[1] in named or not named]
    failed = [] if chosen == "gpu" else sweep(cases, "fused")[0]
    if chosen != "cpu":
        decoders = [case for case in cases if case[0] in ("causal", "image")]
        with mock.patch.dict(os.environ, {SWITCH: "1"}):
            failed_on_gpu, on_graphs = sweep(decoders, "graphs")
        failed += failed_on_gpu
        if not named and len(on_graphs) < LEAST_ON_GRAPHS:
            failed.append(f"(fewer than {LEAST_ON_GRAPHS} types on graphs)")
    sys.exit(f"Failed: {' '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
