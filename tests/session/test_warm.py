"""`state_dir`. Where one process will do, a new model and generator stand for the next."""

import errno
import gc
import json
import pickle
import random
import signal
import stat
import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from hf_hybrid_spec import HybridCandidateGenerator
from hf_hybrid_spec.backends import use
from hf_hybrid_spec.backends.cpu import quantized
from hf_hybrid_spec.cli.main import main
from hf_hybrid_spec.generator.generator import setup_of
from hf_hybrid_spec.policy.cost import Cost
from hf_hybrid_spec.storage import state
from hf_hybrid_spec.target.knowledge import knowledge_of
from tests import tiny

TEXT = random.Random(0).choices(range(2, tiny.VOCAB), k=150)
SCRIPT = """
import json, os, sys, torch
from hf_hybrid_spec import HybridCandidateGenerator
from tests import tiny

generator = HybridCandidateGenerator(state_dir=sys.argv[1], cost={1: 1, 64: 2})
if "killed" in sys.argv:  # just before the first entry would get its name, however soon that is
    replace, die = os.replace, lambda: os.kill(os.getpid(), 9)
    os.replace = lambda old, new: die() if sys.argv[1] in str(new) else replace(old, new)
inputs, answers = tiny.prompts(100, seed=int(sys.argv[2])), []
for _ in range(int(sys.argv[3])):
    ids = tiny.shared().generate(**inputs, max_new_tokens=60, candidate_generator=generator)
    assert ids.equal(tiny.shared().generate(**inputs, max_new_tokens=60))
    answers.append([generator.last_stats.reused_tokens, generator.last_stats.target_passes])
print(json.dumps(answers), flush=True)
"""


def start(folder, seed, calls, *more):
    command = [sys.executable, "-c", SCRIPT, folder, str(seed), str(calls), *more]
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE)


def answers(process):
    printed = process.communicate()[0]
    assert process.returncode == 0
    return json.loads(printed)


def run(folder, model=None, tokens=TEXT[:100], **options):
    """One call of a new generator, which must give plain decoding's tokens."""
    model, ids = model or tiny.build(), torch.tensor([tokens])
    options = {"tokenizer": tiny.tokenizer(), "cost": tiny.FLAT} | options
    generator = HybridCandidateGenerator(state_dir=folder, **options)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": 40}
    assert model.generate(**inputs, candidate_generator=generator).equal(model.generate(**inputs))
    setup_of(generator).warm.folder.flush()
    return generator


def entries(folder, kind=""):
    return sorted((folder / state.FOLDER).glob(f"{kind}*-*"))


def test_processes_at_once_and_a_killed_one_leave_a_warm_start(tmp_path):
    killed = start(tmp_path, 0, 1, "killed")
    killed.communicate()
    assert killed.returncode == -signal.SIGKILL
    both = [start(tmp_path, seed, 2) for seed in (0, 1)]
    for seed, (cold, repeated) in enumerate([*map(answers, both)]):
        ((reused, passes),) = answers(start(tmp_path, seed, 1))
        assert (cold[0], reused) == (0, 96)
        assert passes <= repeated[1] < cold[1] / 3


@pytest.mark.usefixtures("either_runner")
def test_a_prompt_resumes_at_the_last_block_that_it_shares(tmp_path):
    run(tmp_path)
    assert run(tmp_path, tokens=TEXT[:80] + TEXT[:20]).last_stats.reused_tokens == 64
    assert run(tmp_path, tokens=TEXT[1:]).last_stats.reused_tokens == 0


def test_texts_are_written_though_the_model_is_freed_first(tmp_path, monkeypatch):
    """As in a script whose model is a local variable of `main()`."""
    monkeypatch.setattr(state.StateDir, "_work", lambda _: None)  # so only `flush` writes
    model, generator = tiny.build(), HybridCandidateGenerator(state_dir=tmp_path)
    model.generate(torch.tensor([TEXT[:100]]), max_new_tokens=8, candidate_generator=generator)
    setup, reference = setup_of(generator), weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None and not entries(tmp_path)
    setup.warm.folder.flush()
    assert setup.prefixes.nbytes == 0
    assert run(tmp_path).last_stats.reused_tokens == 96


@pytest.mark.parametrize("name", ["gemma3_text", "qwen3_next", "lfm2"])
def test_windows_and_recurrent_layers_resume_at_checkpoints(name, tmp_path):
    def reused(tokens):
        return run(tmp_path, tiny.build(name), tokens).last_stats.reused_tokens

    assert [reused(TEXT[:100]), reused(TEXT[:100])] == [0, 92]
    # The first prompt to part elsewhere leaves a checkpoint there.
    assert [reused(TEXT[:70] + TEXT[start : start + 30]) for start in (1, 2)] == [0, 64]


def test_the_cache_objects_of_transformers_are_not_stored(tmp_path, own_forward):
    stats = [run(tmp_path, tiny.build("qwen3_next")).last_stats for _ in range(2)]
    assert not entries(tmp_path, state.PREFIX) and stats[1].target_passes < stats[0].target_passes


def test_other_weights_settings_or_releases_get_no_keys(tmp_path, monkeypatch):
    run(tmp_path)
    nudged = tiny.build()
    nudged.model.layers[0].mlp.up_proj.weight.data[3, 3] += 1e-6
    for other in nudged, tiny.build(rms_norm_eps=1e-3):
        assert run(tmp_path, other).last_stats.reused_tokens == 0
    assert run(tmp_path).last_stats.reused_tokens == 96
    monkeypatch.setattr(use, "release", lambda: "next")
    later = run(tmp_path).last_stats
    assert later.reused_tokens == 0 and later.target_passes < 10  # the history is for any release


def test_keys_that_prove_wrong_are_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(use, "checksum", lambda *_: b"blind")
    run(tmp_path)
    reused = [run(tmp_path, tiny.build(seed=1)).last_stats.reused_tokens for _ in range(3)]
    assert reused == [0, 0, 96]


def test_a_history_is_for_its_tokenizer(tmp_path):
    assert len(run(tmp_path).history) == 41
    assert len(run(tmp_path, tiny.build(seed=1)).history) == 82
    other = tiny.tokenizer([chr(300 + code) for code in range(tiny.VOCAB - 2)])
    assert len(run(tmp_path, tokenizer=other).history) == 41


@pytest.mark.parametrize("damage", ["cut", "flip", "empty", "swap"])
def test_damaged_entries_are_missing_ones(damage, tmp_path):
    sources = ["suffix", "self"]
    run(tmp_path, sources=sources)
    contents = [path.read_bytes() for path in entries(tmp_path)]
    for path, content, other in zip(
        entries(tmp_path), contents, contents[-1:] + contents, strict=False
    ):
        flipped = content[:-9] + bytes([content[-9] ^ 1]) + content[-8:]
        path.write_bytes(
            {"cut": content[:-20], "flip": flipped, "empty": b"", "swap": other}[damage]
        )
    generator = run(tmp_path, sources=sources)
    assert (generator.last_stats.reused_tokens, len(generator.history)) == (0, 41)
    assert run(tmp_path, sources=sources).last_stats.reused_tokens == 96


def test_the_copy_and_the_costs_come_back(tmp_path, monkeypatch):
    def passes(model):
        made = knowledge_of(model).made
        tables = [table for key, table in made.items() if Cost in [*key_of(key)]]
        return sum(curve.passes for table in tables for curve in table.values())

    def key_of(key):
        return key if isinstance(key, tuple) else ()

    first, second = tiny.build(), tiny.build()
    run(tmp_path, first, sources=["self"], cost=None)
    monkeypatch.setattr(quantized, "_stretches", None)  # so nothing can be rounded again
    stats = run(tmp_path, second, sources=["self"], cost=None).last_stats
    assert stats.accepted["self"] and passes(second) >= passes(first) + stats.target_passes - 1


def test_a_full_disk_costs_one_warning(tmp_path, monkeypatch, caplog):
    def full(tensors, path, header):
        Path(path).write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(state, "save_file", full)
    run(tmp_path)
    assert not entries(tmp_path) and caplog.text.count("No space left") == 1


def test_it_is_bounded_and_keeps_what_is_used(tmp_path, monkeypatch):
    monkeypatch.setattr(state, "MAX_BYTES", 11 * state.MIN_ENTRY_BYTES)
    (theirs := tmp_path / "notes.txt").write_text("not ours")
    for start in range(1, 6):
        run(tmp_path, tokens=TEXT[:64] + TEXT[start : start + 70])
        assert len(entries(tmp_path)) <= 11
    assert run(tmp_path).last_stats.reused_tokens == 64 and theirs.exists()


def test_it_is_private_and_clearing_the_history_deletes_all_text(tmp_path):
    generator = run(tmp_path / "new")
    paths = tmp_path / "new" / state.FOLDER, *entries(tmp_path / "new")
    assert len(paths) > 5 and not any(stat.S_IMODE(path.stat().st_mode) & 0o77 for path in paths)
    generator = pickle.loads(pickle.dumps(generator))
    generator.history.clear()
    assert entries(tmp_path / "new") == entries(tmp_path / "new", state.LEARNED)


def test_without_a_history_no_text_is_written(tmp_path):
    run(tmp_path, history=False)
    assert entries(tmp_path) == entries(tmp_path, state.LEARNED) != []


def test_what_is_no_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    for value in tmp_path / "file", "", True:
        with pytest.raises(ValueError, match="`state_dir` must be"):
            HybridCandidateGenerator(state_dir=value)


def test_the_command_line_takes_it(model_folder, tmp_path, monkeypatch):
    folders = []
    monkeypatch.setattr(state.StateDir, "later", lambda self, *_: folders.append(self.folder))
    flags = ["--model", model_folder, "--state-dir", str(tmp_path), "--max-new-tokens", "4"]
    assert main(["generate", *flags, "Hello"]) == 0
    assert set(folders) == {tmp_path / state.FOLDER}


def test_clearing_deletes_what_a_killed_write_left_though_the_generator_is_gone(tmp_path):
    run(tmp_path)
    (tmp_path / state.FOLDER / ".tmpA1b2C3").write_bytes(b"keys and values")
    history = HybridCandidateGenerator(state_dir=tmp_path).history
    gc.collect()
    history.clear()
    left = {path.name.partition("-")[0] for path in (tmp_path / state.FOLDER).iterdir()}
    assert left <= {state.LEARNED, ".lock"} and state.LEARNED in left


def test_it_never_takes_more_than_its_share_of_a_disk_and_never_drops_the_history(
    tmp_path, monkeypatch
):
    """The disk is simulated, and has 32 MiB."""
    folder, sizes, save = state.StateDir(tmp_path), [], state.save_file

    def used():
        return sum(path.stat().st_size for path in folder.folder.iterdir())

    def fill():
        for kind, number in [(state.HISTORY, 0), *((state.PREFIX, n) for n in range(30))]:
            folder.write(state.name_of(kind, number), state.Entry({"keys": torch.ones(500_000)}))
        folder.write(state.name_of(state.COPY), state.Entry({"blocks": torch.ones(2_000_000)}))

    monkeypatch.setattr(state.shutil, "disk_usage", lambda _: SimpleNamespace(free=2**25 - used()))
    monkeypatch.setattr(state, "save_file", lambda *given: (save(*given), sizes.append(used())))
    folder.later("all", fill)
    folder.flush()
    assert len(sizes) == 31 and 2**22 < max(sizes) <= 2**23
    assert folder.has(state.name_of(state.HISTORY, 0)) and folder.has(
        state.name_of(state.PREFIX, 29)
    )
