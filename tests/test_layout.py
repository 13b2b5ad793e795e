"""What the import rules in pyproject.toml cannot say."""

import ast
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import hf_hybrid_spec

PACKAGE = Path(hf_hybrid_spec.__file__).parent
ROOT = Path(__file__).parents[1]


def nodes_by_file(*folders):
    paths = sorted(path for folder in folders for path in folder.rglob("*.py"))
    assert paths
    return {path: list(ast.walk(ast.parse(path.read_text(encoding="utf-8")))) for path in paths}


def test_no_module_uses_the_private_names_of_another():
    defined, used = defaultdict(set), defaultdict(set)
    for path, nodes in nodes_by_file(PACKAGE).items():
        for node in nodes:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                defined[path].add(node.name)
            elif isinstance(node, ast.alias):
                assert not node.name.startswith("_"), path
            elif isinstance(node, ast.Attribute):
                is_of_self = isinstance(node.value, ast.Name) and node.value.id == "self"
                (defined if is_of_self else used)[path].add(node.attr)
    ours = set().union(*defined.values())
    private = {name for name in ours if name.startswith("_") and not name.startswith("__")}
    also_in_libraries = {"_prefill", "_sample", "_schema"}  # Transformers' and PyTorch's
    found = {path: used[path] & private - defined[path] - also_in_libraries for path in used}
    assert len(private) > 100
    assert not {path: names for path, names in found.items() if names}


def test_each_class_has_a_name_of_its_own():
    homes = defaultdict(list)
    for path, nodes in nodes_by_file(PACKAGE).items():
        for node in nodes:
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(path)
    assert not {name: paths for name, paths in homes.items() if len(paths) > 1}


def test_no_variable_is_called_own():
    """The word says whose a thing is, and not what it is."""
    folders = PACKAGE, *(ROOT / name for name in ("benchmarks", "examples", "tests", "tools"))
    found = [
        (path, node.lineno)
        for path, nodes in nodes_by_file(*folders).items()
        for node in nodes
        for field in ("id", "arg", "attr")
        if getattr(node, field, None) in ("own", "_own")
    ]
    assert not found


def test_no_benchmark_imports_the_tests():
    found = [
        path
        for path, nodes in nodes_by_file(ROOT / "benchmarks").items()
        for node in nodes
        if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "tests"
    ]
    assert not found


def test_a_policy_runs_without_pytorch_or_transformers():
    code = """
import sys
from hf_hybrid_spec.policy.context import PolicyConfig, TargetInfo, TargetState
from hf_hybrid_spec.policy.cost import FixedCost
from hf_hybrid_spec.policy.speculator import Speculator

speculator = Speculator()
policy = speculator.policy(PolicyConfig(), TargetInfo(FixedCost({1: 1.0})), TargetState())
policy.add(request := speculator.request(41, [*range(10, 40), 10, 11, 12], 50))
assert policy.propose({41: 3})[41].tokens == [13, 14, 15]
request.tokens += [7, 8]
policy.remove(41)
assert len(speculator.history) == 3 and not policy.requests
assert "torch" not in sys.modules and "transformers" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
