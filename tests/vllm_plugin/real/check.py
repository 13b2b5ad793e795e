"""The plug-in in the real vLLM, whose plain decoding is the oracle. `make test-vllm` runs this."""

import cpu  # noqa: F401

# isort: split
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from engine import MODEL
from transformers import AutoConfig, AutoTokenizer
from vllm import EngineArgs
from vllm.v1.worker.gpu.spec_decode.adaptive_verification import assign_draft_token_budget

from hf_hybrid_spec import Eagle3Head, History, PayoffPredictor
from hf_hybrid_spec.drafters.eagle3.config import HeadConfig
from hf_hybrid_spec.vllm_plugin.options import Options
from hf_hybrid_spec.vllm_plugin.proposer import Proposer

TOKENS, FEW_TOKENS = 48, 20
OURS = {"method": "hybrid_verified"}
PEERS = {
    "ngram": {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 8},
    "suffix": {"method": "suffix"},
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    def run(config, *rounds, tokens=TOKENS):
        report = tmp_path_factory.mktemp("run") / "report.json"
        arguments = [str(report), str(tokens), json.dumps(config), *rounds]
        script = Path(__file__).with_name("engine.py")
        subprocess.run([sys.executable, script, *arguments], check=True)
        return json.loads(report.read_text())

    return run


@pytest.fixture(scope="module")
def plain(run):
    return run(None, "first")


@pytest.fixture(scope="module")
def expected(plain):
    return plain["first"]["outputs"]


@pytest.fixture(scope="module")
def ours(run):
    return run(OURS, "first", "repeated", "disturbed", "salted", "salted again")


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    """Random weights, in a folder whose name does not tell vLLM what it holds."""
    sizes = AutoConfig.from_pretrained(MODEL).to_dict() | {"draft_vocab_size": 1024}
    sizes["tie_word_embeddings"] = False
    config = HeadConfig.from_dict(sizes | {"eagle_aux_hidden_state_layer_ids": [2, 15, 27]})
    config = replace(config, target_name=MODEL)
    torch.manual_seed(0)
    Eagle3Head(config).save_pretrained(folder := tmp_path_factory.mktemp("head") / "mine")
    return str(folder)


def tokens_a_step(result):
    """After each request's prefill."""
    count = len(result["outputs"])
    tokens = sum(map(len, result["outputs"].values()))
    return (tokens - count) / (sum(result["steps"].values()) - count)


def configured(**config):
    arguments = EngineArgs(MODEL, max_model_len=256, speculative_config=OURS | config)
    return arguments.create_engine_config().speculative_config


def test_vllm_does_not_import_the_package_unless_asked(plain, ours):
    assert not plain["imported"] and ours["imported"]
    assert tokens_a_step(plain["first"]) == 1


def test_concurrent_requests_get_the_plain_output_in_fewer_steps(ours, expected):
    assert len(expected) == 4
    assert ours["first"]["outputs"] == expected
    assert tokens_a_step(ours["first"]) > 1.2


def test_a_repeated_request_takes_fewer_steps(ours, expected):
    assert ours["repeated"]["outputs"] == expected
    assert all(ours["repeated"]["steps"][id] <= ours["first"]["steps"][id] for id in expected)
    assert ours["repeated"]["steps"]["chat"] < ours["first"]["steps"]["chat"] / 2


def test_aborted_and_preempted_requests_leave_nothing(ours, expected):
    outputs = ours["disturbed"]["outputs"]
    assert len(outputs.get("chat", ())) < len(expected["chat"])
    assert outputs | {"chat": expected["chat"]} == expected
    assert ours["preemptions"] == 3 and ours["left"] == 0


@pytest.mark.parametrize("drafter", ["draft model", "head"])
def test_the_rule_uses_both_sources(run, expected, head, drafter, tmp_path):
    history = History()
    history.warm([expected["extract"], expected["chat"]], AutoTokenizer.from_pretrained(MODEL))
    history.save(tmp_path / "history.safetensors")
    PayoffPredictor.default().save_pretrained(tmp_path / "predictor")
    options = {"history": "history.safetensors", "predictor": "predictor"}
    options = {name: str(tmp_path / file) for name, file in options.items()}
    config = {"model": head if drafter == "head" else MODEL, "num_speculative_tokens": 3}
    report = run(OURS | config | {"speculator_options": options}, "first", tokens=FEW_TOKENS)
    assert report["first"]["outputs"] == {
        id: output[:FEW_TOKENS] for id, output in expected.items()
    }
    accepted = report["first"]["accepted"]
    assert sum(accepted["cache"]) > len(accepted["cache"]) and accepted["drafter"]
    if drafter == "draft model":  # the target itself, so only a stale KV cache could make it miss
        assert set(accepted["drafter"]) == {3}
    assert report["left"] == 0


def test_vllm_trims_by_our_confidences():
    """Its kernel alone, as adaptive verification needs CUDA graphs."""
    proposer = Proposer(Options(), 4, 2, 100)
    proposer.add(0, list(range(10, 40)), 30, 50)
    proposer.add(1, [*range(10, 40), *range(10, 25)], 45, 50)
    confidences = torch.tensor([chain.confidences for chain in proposer.propose([0, 1]).values()])
    admitted, scratch = torch.tensor([4, 4], dtype=torch.int32), torch.empty(8, dtype=torch.int32)
    assign_draft_token_budget(confidences, torch.arange(2), admitted, 4, scratch)
    assert admitted.tolist() == [0, 4]


def test_the_drafter_is_told_by_its_checkpoint(head):
    assert configured().num_speculative_tokens == 8
    assert configured(model=head, num_speculative_tokens=3).method == "eagle3"
    assert configured(model=MODEL, num_speculative_tokens=3).method == "draft_model"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"speculator_options": {"treshold": 3}}, "Unknown argument `treshold`"),
        ({"speculator_options": {"history": __file__}}, "Cannot load a `history`"),
        ({"model": MODEL, "draft_sample_method": "probabilistic"}, 'must be "greedy"'),
    ],
)
def test_mistakes_are_reported_before_the_model_loads(config, message):
    with pytest.raises((TypeError, ValueError), match=message):
        configured(**config)


def test_beside_the_methods_of_vllm(run, ours, expected, capsys):
    reports = {"hybrid_verified": ours}
    for name, config in PEERS.items():
        reports[name] = run(config | {"num_speculative_tokens": 8}, "first", "repeated")
        assert reports[name]["first"]["outputs"] == expected
        assert not reports[name]["imported"]
    with capsys.disabled():
        print("\n\n| tokens a step | first | repeated |\n|---|---|---|")
        for name, report in reports.items():
            first, repeated = (tokens_a_step(report[phase]) for phase in ("first", "repeated"))
            print(f"| `{name}` | {first:.2f} | {repeated:.2f} |")


def test_a_salt_has_a_history_of_its_own(ours, expected):
    steps = {name: sum(ours[name]["steps"].values()) for name in ("repeated", "salted")}
    assert ours["salted"]["outputs"] == ours["salted again"]["outputs"] == expected
    assert steps["salted"] > 1.5 * steps["repeated"]
    assert steps["salted"] > 1.5 * sum(ours["salted again"]["steps"].values())
