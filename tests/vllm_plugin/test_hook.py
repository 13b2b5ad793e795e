"""The entry point, under an imitation of vLLM's modules."""

import subprocess
import sys
import tomllib
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
[ENTRY_POINT] = PROJECT["entry-points"]["vllm.general_plugins"].values()


def test_it_registers_names_and_imports_nothing():
    code = f"""
import sys
from pkgutil import resolve_name
from types import SimpleNamespace

methods = {{}}
registry = SimpleNamespace(register_speculative_method=methods.__setitem__)
sys.modules["vllm"] = SimpleNamespace(__version__="0.35.2+cu130")
sys.modules["vllm.v1.worker.gpu.spec_decode.speculator_config"] = registry
resolve_name({ENTRY_POINT!r})()
assert methods["hybrid_verified"] == "hf_hybrid_spec.vllm_plugin.config.CacheConfig"
assert not {{"hf_hybrid_spec", "numpy", "torch", "transformers", "wrapt"}} & sys.modules.keys()
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@pytest.mark.parametrize("version", ["0.11.0", "0.34.1", "0.36.0", "0.350.0", "dev"])
def test_another_release_is_refused_only_to_those_who_ask(monkeypatch, version):
    class EngineArgs(SimpleNamespace):
        def create_speculative_config(self, target):
            return target

    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version))
    resolve_name(ENTRY_POINT)()  # in a process that has no EngineArgs
    module = SimpleNamespace(EngineArgs=EngineArgs)
    monkeypatch.setitem(sys.modules, "vllm.engine.arg_utils", module)
    resolve_name(ENTRY_POINT)()
    for config in None, {}, {"method": "ngram"}:
        assert EngineArgs(speculative_config=config).create_speculative_config(target=7) == 7
    name = "hybrid_verified"
    for asked in {"speculative_config": {"method": name}}, {"spec_method": name}:
        with pytest.raises(ValueError, match=f"needs vLLM 0.35, and this is {version}"):
            EngineArgs(**asked).create_speculative_config(7)


def test_the_extra_installs_the_supported_release():
    release = resolve_name("hf_hybrid_spec_vllm:RELEASE")
    assert PROJECT["optional-dependencies"]["vllm"] == [f"vllm=={release}.*"]
