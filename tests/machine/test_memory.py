import pytest
import torch

from hf_hybrid_spec.machine import cgroups, memory

V2 = "memory.max", "memory.current", "inactive_file"
V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"


@pytest.mark.parametrize(
    ("membership", "names", "groups"),
    [
        ("0::/", V2, {"": 9000}),
        ("0::/slurm/job/step", V2, {"slurm/job": 9000, "slurm/job/step": "max", "slurm": 10**6}),
        ("0::/seen/only/from/the/host", V2, {"": 9000}),
        ("5:cpu:/other\n4:memory:/slurm/job\n0::/", V1, {"memory/slurm": 9000, "memory": 2**63}),
        ("4:cpu,memory:/docker/abc", V1, {"memory": 9000}),
    ],
)
def test_the_tightest_limit_of_any_enclosing_cgroup(
    membership, names, groups, tmp_path, monkeypatch
):
    limit_file, use_file, reclaimable = names
    for folder, limit in groups.items():
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / limit_file).write_text(f"{limit}\n")
        (tmp_path / folder / use_file).write_text("5000\n")
        (tmp_path / folder / "memory.stat").write_text(f"anon 4700\n{reclaimable} 300\n")
    (tmp_path / "cgroup").write_text(membership + "\n")
    monkeypatch.setattr(cgroups, "_CGROUPS", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIPS", tmp_path / "cgroup")
    assert memory.free_bytes(torch.device("cpu")) == 9000 - 5000 + 300
