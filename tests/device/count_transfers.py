"""Prints, as JSON, the most that one pass of each kind did on the simulated device in each case."""

import json
from collections import Counter, defaultdict

import torch

from benchmarks.gpu_check import simulated
from hf_hybrid_spec.drafters.draft_model import ModelDrafter
from hf_hybrid_spec.drafters.eagle3.drafter import HeadDrafter
from hf_hybrid_spec.engine.engine import Engine
from tests.device import cases

most = defaultdict(Counter)


def count(owner, name, kind):
    """What the methods that this one calls have counted as theirs is not counted again."""
    method = getattr(owner, name)

    def counted(self, *args):
        outer = simulated.counts.copy()
        simulated.counts.clear()
        result = method(self, *args)
        most[kind] |= simulated.counts
        simulated.counts.clear()
        simulated.counts.update(outer)
        return result

    setattr(owner, name, counted)


count(Engine, "step", "target")
count(Engine, "_prefill", "prefill")
count(Engine, "_retire", "ending")
count(ModelDrafter, "run", "drafter")
count(ModelDrafter, "_pending", "prefill")
count(HeadDrafter, "begin", "prefill")
count(HeadDrafter, "expand", "drafter")
results = {}


def run(name, case, place=simulated.place):
    most.clear()
    with simulated.Simulation(), simulated.Kernels():
        runner = cases.check(case, simulated.DEVICE, place).runner
    results[name] = {"runner": runner} | {k: most[k] for k in ("target", "drafter") if most[k]}


for name, case in cases.CASES.items():
    run(name, case)
with torch.compiler.set_stance("force_eager"):  # the compiler cannot trace the simulation
    run(
        "static",
        cases.CASES["a sampled batch"],
        lambda model: simulated.place(model).compile(backend="eager"),
    )
print(json.dumps(results))
