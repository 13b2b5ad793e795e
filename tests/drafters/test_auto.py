"""Drafters that nobody has named: a checkpoint's MTP layers, and "auto". The Hub is a mock."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import CommitOperationAdd, HfApi
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from hf_hybrid_spec import HybridCandidateGenerator, attach, detach
from hf_hybrid_spec.cli.main import main
from hf_hybrid_spec.drafters import published
from hf_hybrid_spec.drafters.mtp.kind import MTP, missing_release
from hf_hybrid_spec.machine import memory
from hf_hybrid_spec.target.knowledge import knowledge_of
from tests import tiny
from tests.backends.cpu.families import build
from tests.drafters.test_published import Z_LAB, QwenMtp
from tests.storage.conftest import hub  # noqa: F401

pytestmark = pytest.mark.usefixtures("hub")
PROMPT = {"input_ids": torch.tensor([[3, 9, 4, 8, 5, 7, 6, 11, 10]]), "max_new_tokens": 12}


@pytest.fixture
def server(request):
    return request.getfixturevalue("hub")


def publish(server, name, folder, **texts):
    api = HfApi(token=server.token)
    api.create_repo(name, exist_ok=True)
    files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
    files |= {f"{file}.md": text.encode() for file, text in texts.items()}
    added = [CommitOperationAdd(*file) for file in files.items()]
    api.create_commit(name, added, commit_message="Add")
    server.requests.clear()


def run(model, generator=None, **options):
    """The statistics of a call that gives plain decoding's tokens."""
    generator = generator or HybridCandidateGenerator(cost=tiny.FLAT)
    torch.manual_seed(0)
    plain = model.generate(**PROMPT | options)
    torch.manual_seed(0)
    assert model.generate(**PROMPT | options, candidate_generator=generator).equal(plain)
    assert generator.last_stats.fallback_reason is None
    return generator.last_stats


def with_mtp(folder, change=dict):
    if reason := missing_release():
        pytest.skip(reason)
    kinds = ["linear_attention", "full_attention"]
    model = build("qwen3_5_text", num_hidden_layers=2, layer_types=kinds, eos_token_id=None)
    model.save_pretrained(folder)
    path, layer = folder / "model.safetensors", dict(QwenMtp(model).tensors(False))
    save_file(load_file(path) | change(layer), path, {"format": "pt"})
    return folder


def test_mtp_layers_on_disk_draft_by_default(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(with_mtp(tmp_path / "model"))
    assert run(model).drafted["model"]
    assert run(model, do_sample=True).drafted["model"], "a seed still gives plain sampling's text"
    assert not run(model, HybridCandidateGenerator(sources=["suffix"])).drafter_passes
    attach(model)
    detach(model)
    assert MTP not in knowledge_of(model).made


def test_they_come_from_the_cache_although_the_hub_has_a_newer_revision(server, tmp_path):
    publish(server, "team/model", with_mtp(tmp_path / "model"))
    model = AutoModelForCausalLM.from_pretrained("team/model")
    publish(server, "team/model", Z_LAB / "target")
    assert run(model).drafted["model"] and not server.requests


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        (lambda _: {}, ""),
        (lambda layer: {name: t.to(torch.float8_e4m3fn) for name, t in layer.items()}, ""),
        (lambda layer: dict(list(layer.items())[1:]), "weights are missing"),
    ],
)
def test_layers_that_are_stripped_quantized_or_damaged_are_no_error(tmp_path, change, advice):
    model = AutoModelForCausalLM.from_pretrained(with_mtp(tmp_path / "model", change))
    for _ in range(2):
        stats = run(model)
        assert not stats.drafter_passes
        assert advice in " ".join(stats.advice) and bool(stats.advice) == bool(advice)


def test_they_stay_on_disk_when_memory_is_short(tmp_path, monkeypatch):
    model = AutoModelForCausalLM.from_pretrained(with_mtp(tmp_path / "model"))
    monkeypatch.setattr(memory, "free_bytes", lambda _: 100_000)
    stats = run(model)
    assert not stats.drafter_passes and 'pass `assistant_model="mtp"`' in stats.advice[0]
    assert run(model, HybridCandidateGenerator(MTP, cost=tiny.FLAT)).drafted["model"]


def target(tmp_path, name="Qwen3-8B"):
    shutil.copytree(Z_LAB / "target", tmp_path / name)
    return AutoModelForCausalLM.from_pretrained(tmp_path / name)


def auto(**options):
    return HybridCandidateGenerator("auto", cost=tiny.FLAT, **options)


def test_auto_takes_the_best_that_loads_and_looks_only_once(server, tmp_path):
    best, second, *_ = published.drafters_for("Qwen/Qwen3-8B", may_download=False)
    pickled = tmp_path / "pickled"
    shutil.copytree(Z_LAB / "full", pickled)
    torch.save(load_file(pickled / "model.safetensors"), pickled / "pytorch_model.bin")
    (pickled / "model.safetensors").unlink()
    (pickled / "dflash.py").write_text("raise SystemExit")
    publish(server, best, pickled)
    publish(server, second, Z_LAB / "full")
    model = target(tmp_path)
    assert not run(model).drafter_passes and not server.requests, "nothing is fetched unasked"
    assert run(model, auto()).drafted["model"]
    assert not [request for request in server.requests if ".bin" in str(request)]
    assert not [request for request in server.requests if ".py" in str(request)]
    server.requests.clear()
    assert run(model, auto()).drafted["model"] and not server.requests


def test_without_an_entry_or_the_hub_the_call_goes_on(tmp_path):
    stats = run(target(tmp_path, "unheard-of"), auto())
    assert stats.advice == ["No published drafter is known for this model."]
    stats = run(target(tmp_path, "Qwen3-32B"), auto())
    assert (
        not stats.drafter_passes and "Qwen3-32B-speculator.eagle3 was left out" in stats.advice[0]
    )


def test_a_drafter_that_does_not_fit_the_model_is_left_out(server, tmp_path):
    publish(server, "z-lab/Qwen3.5-4B-DFlash", Z_LAB / "full")
    tiny.build(hidden_size=24).save_pretrained(tmp_path / "Qwen3.5-4B")
    stats = run(AutoModelForCausalLM.from_pretrained(tmp_path / "Qwen3.5-4B"), auto())
    assert not stats.drafter_passes and "for another target" in stats.advice[-1]


def test_a_seeded_text_does_not_depend_on_whether_one_is_found(server, tmp_path):
    publish(server, "z-lab/Qwen3.5-4B-DFlash", Z_LAB / "full")
    texts, passes = [], []
    for name in "Qwen3.5-4B", "unheard-of":
        model, generator = target(tmp_path, name), auto()
        torch.manual_seed(0)
        texts.append(model.generate(**PROMPT, do_sample=True, candidate_generator=generator))
        passes.append(generator.last_stats.drafter_passes)
    assert torch.equal(*texts) and passes[0] > passes[1] == 0


@pytest.mark.parametrize(
    ("name", "is_known"),
    [
        ("Qwen/Qwen3-8B-AWQ", True),
        ("unsloth/qwen3-8b-unsloth-bnb-4bit", True),
        ("RedHatAI/Qwen3-8B-quantized.w4a16", True),
        ("/models/Qwen3-8B/", True),
        ("/cache/models--Qwen--Qwen3-8B/snapshots/0a1b", True),
        ("Qwen/Qwen3-8B-Base", False),
        ("deepseek-ai/DeepSeek-R1-0528-Qwen3-8B", False),
        ("", False),
    ],
)
def test_a_copy_is_known_by_its_name(name, is_known):
    expected = published.drafters_for("Qwen/Qwen3-8B", may_download=False) if is_known else []
    assert published.drafters_for(name, may_download=False) == expected


def test_a_fine_tune_is_known_by_the_cards_of_its_bases(server, tmp_path):
    (folder := tmp_path / "mine").mkdir()
    publish(server, "team/tuned", folder, README="---\nbase_model:\n- Qwen/Qwen3-32B\n---\n")
    card = folder / "README.md"
    card.write_text("---\r\nbase_model: team/tuned\r\n---\r\nText")
    assert not published.drafters_for(str(folder), may_download=False) and not server.requests
    (drafter,) = published.drafters_for(str(folder), may_download=True)
    assert "Qwen3-32B" in drafter
    for metadata in "base_model: [Qwen/Qwen3-32B, a/b]", "base_model: {", f"base_model: {folder}":
        card.write_text(f"---\n{metadata}\n---\n")
        assert not published.drafters_for(str(folder), may_download=True)


def test_advice_names_the_drafter_when_new_text_held_a_call_back(server, tmp_path):
    generator = HybridCandidateGenerator(cost={1: 1, 2: 1000})
    stats = run(target(tmp_path, "Qwen3-32B"), generator, max_new_tokens=40, min_new_tokens=40)
    assert '"auto"`, which downloads RedHatAI/Qwen3-32B-speculator.eagle3' in stats.advice[-1]
    assert not server.requests


def test_each_entry_has_its_source():
    entries = json.loads(Path(published.__file__).with_suffix(".json").read_text())
    assert len({(entry["model"], entry["drafter"]) for entry in entries}) == len(entries) > 30
    assert all(entry["source"].startswith("https://") for entry in entries)


def test_a_companion_cannot_copy_it():
    with pytest.raises(ValueError, match='cannot copy the drafter that "auto" finds'):
        auto(companion_model="quantized")


def test_the_commands_take_it(server, model_folder, tmp_path):
    shutil.copytree(model_folder, folder := tmp_path / "Qwen3.5-4B")
    (prompts := tmp_path / "prompts.txt").write_text("some words\n")
    flags = ["--model", folder, "--assistant", "auto", "--prompts", prompts, "--max-new-tokens", 4]
    assert not main(["generate", *map(str, flags), "--output", str(tmp_path / "out.jsonl")])
    assert any("Qwen3.5-4B-DFlash" in str(request) for request in server.requests)
    assert len((tmp_path / "out.jsonl").read_text().splitlines()) == 1
