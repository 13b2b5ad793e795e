"""Passes on a simulated accelerator, where each case must also give the CPU's tokens."""

import json
import subprocess
import sys
from pathlib import Path

from tests.device.cases import CASES


def test_each_pass_takes_one_upload_and_one_read_and_a_trees_attention_is_fused():
    command = [sys.executable, "-m", "tests.device.count_transfers"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    results = json.loads(output.splitlines()[-1])
    assert len(results) == 2 * (len(CASES) + 2)
    for label, kinds in results.items():
        name, _, has_no_graphs = label.partition(", without")
        runner = kinds.pop("runner")
        assert runner == ("chains" if name == "chains" else "trees" if has_no_graphs else "graphs")
        assert ("drafter" in kinds) == bool(name in CASES and CASES[name].drafter)
        for kind, most in kinds.items():
            assert most.get("replays", 0) == (runner == "graphs"), (label, kind)
            if runner == "chains":  # the model makes their masks, and may read one as it does so
                assert most["uploads"] == 1 and most["reads"] <= 2
                continue
            assert (most["uploads"], most["reads"]) == (1, 1), (label, kind)
            assert most["masked attention"], (label, kind)
            assert runner == "graphs" or "slow attention" not in most, (label, kind)
