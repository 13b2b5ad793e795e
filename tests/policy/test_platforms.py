import pytest

from hf_hybrid_spec.kernels import toolchain
from hf_hybrid_spec.policy.native.library import SOURCE


@pytest.mark.parametrize(
    ("target", "magic"), [("x86_64-windows-gnu", b"MZ"), ("aarch64-macos", b"\xcf\xfa\xed\xfe")]
)
def test_the_drafting_code_compiles_for_other_systems(target, magic, tmp_path):
    built = toolchain._compile(
        SOURCE, (*toolchain._FLAGS, "-target", target), tmp_path
    ).read_bytes()
    assert built.startswith(magic) and b"grow_plan" in built
