import ctypes
import shutil
import subprocess
import sys

import pytest
import torch

from hf_hybrid_spec.backends.cpu.kernels import native
from hf_hybrid_spec.machine import libraries
from hf_hybrid_spec.policy.native import structs
from tools import toolchain

LOAD = """
import sys
from hf_hybrid_spec.machine import libraries
from hf_hybrid_spec.policy.native import structs
if "no compiler" in sys.argv:
    sys.modules["ziglang"] = None
print(libraries.load("drafting", vars(structs)).answer())
assert "torch" not in sys.modules
"""


@pytest.fixture
def clone(tmp_path):
    """Its drafting code has one more function."""
    for folder in "hf_hybrid_spec", "tools":
        shutil.copytree(toolchain.ROOT / folder, tmp_path / folder)
    edit(tmp_path, "library.c", "\n\n", "\nint answer(void) { return 42; }\n")
    return tmp_path


def edit(clone, name, old, new):
    path = clone / "hf_hybrid_spec" / "policy" / "native" / name
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def start(clone, *arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, "-c", LOAD, *arguments], cwd=clone, **pipes)


def output(clone, *arguments):
    return start(clone, *arguments).communicate()[0]


def test_a_clone_compiles_what_has_changed_and_nothing_else(clone):
    assert [process.communicate()[0] for process in [start(clone), start(clone)]] == ["42\n"] * 2
    assert output(clone, "no compiler") == "42\n"
    edit(clone, "library.c", "42", "43")
    assert "pip install ziglang" in output(clone, "no compiler")
    assert output(clone) == "43\n"
    edit(clone, "library.c", "43", "undeclared")
    assert "undeclared identifier" in output(clone)


def test_fields_in_another_order_than_pythons_are_refused(clone):
    edit(clone, "recycled.h", "capacity, mask, count", "mask, capacity, count")
    assert "offsetof(Recycled, capacity) is 20, but Python expects 16" in output(clone)


def test_a_library_from_other_sources_is_refused():
    class Ranked(ctypes.Structure):
        _fields_ = (*structs.Ranked._fields_, ("more", ctypes.c_int64))

    with pytest.raises(OSError, match=r"sizeof\(Ranked\) is 16, but Python expects 24"):
        libraries.load("drafting", vars(structs) | {"Ranked": Ranked})


def test_without_its_kernels_a_process_goes_on(monkeypatch, caplog):
    monkeypatch.setattr(libraries, "open_library", lambda name: ctypes.CDLL(f"/no/{name}.so"))
    assert native._library.__wrapped__(torch.float32, "baseline") is None
    assert "kernels-float32-baseline" in caplog.text


def test_a_wheel_has_every_library_that_may_be_asked_for():
    extended = {cpu for _, cpu in native.DOT_PRODUCTS.values()}
    assert {*toolchain.X86, *toolchain.ARM} == {"baseline", *native.CPUS.values(), *extended}
    assert {*toolchain.DTYPES} == {*native.DTYPES.values()}
