"""Prints, as JSON, the most that one pass of each kind did on the simulated device in each case."""

import json
import os
from collections import Counter, defaultdict
from functools import partial

from benchmarks.gpu_check import simulated
from hf_hybrid_spec.backends import table
from hf_hybrid_spec.backends.cuda.graphs import Graphs
from hf_hybrid_spec.drafters.draft_model import ModelDrafter
from hf_hybrid_spec.drafters.layers import RotaryAngles
from hf_hybrid_spec.drafters.states.replayed import ReplayedDrafter
from hf_hybrid_spec.drafters.states.stepped import SteppedDrafter
from hf_hybrid_spec.drafters.states.workspace import Workspace
from hf_hybrid_spec.engine.engine import Engine
from hf_hybrid_spec.machine.interpreting import SWITCH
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
count(RotaryAngles, "at", "first use")
count(SteppedDrafter, "catch_up", "drafter")
count(SteppedDrafter, "expand", "drafter")
count(ReplayedDrafter, "run", "drafter")
results = {}


def run(name, check):
    most.clear()
    with simulated.Simulation(), simulated.Kernels():
        runner = check(simulated.DEVICE, simulated.place).runner
    results[name] = {"runner": runner} | {k: most[k] for k in ("target", "drafter") if most[k]}


def replay(self, key, work):
    """The simulation cannot trace, so a replay is the pass itself."""
    simulated.counts["replays"] += 1
    return work(), False


checks = {name: partial(cases.check, case) for name, case in cases.CASES.items()}
checks |= {"one seeded row": cases.check_seeded_row, "a mix of jobs": cases.check_mixed_jobs}
for name, check in checks.items():
    run(f"{name}, without graphs", check)
os.environ[SWITCH] = "1"
Workspace.run = Graphs.run = Graphs.run_recorded = replay
table.BACKENDS = [backend for backend in table.BACKENDS if backend.name != "fused"]
for name, check in checks.items():
    run(name, check)
print(json.dumps(results))
