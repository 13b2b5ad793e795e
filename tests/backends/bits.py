"""The check that a token's logits have the same bits in any pass, for any backend."""

import os
import random
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from hf_hybrid_spec.backends.needs import Needs
from hf_hybrid_spec.backends.table import choose_backend
from hf_hybrid_spec.machine.interpreting import SWITCH
from hf_hybrid_spec.policy.draft import ROOT, Draft


@contextmanager
def backend_of(model, name, **needs):
    switch = {SWITCH: "1"} if name == "graphs" and model.device.type == "cpu" else {}
    with mock.patch.dict(os.environ, switch), torch.no_grad(), ExitStack() as stack:
        backend = choose_backend(model, Needs(**{"fast": True, "measured": False, **needs}), stack)
        assert backend.name == name, backend.use.advice
        yield backend


def text(length, seed=0):
    return random.Random(seed).choices(range(3, 90), k=length)


def tree_and_path(nodes):
    """A random tree, and the nodes that lead to its last."""
    pick = random.Random(1)
    parents = [pick.randint(max(ROOT, node - 4), node - 1) for node in range(nodes)]
    return Draft(text(nodes, 1), parents), list(Draft(list(range(nodes)), parents).paths()[-1])


def logits_in_each_way(backend, length, nodes):
    """The logits along one branch after a prompt, by how they were run. Some have only the last."""
    runner, prompt, (tree, path) = backend.new_runner(), text(length), tree_and_path(nodes)
    branch, steps = [tree.tokens[node] for node in path], []
    runner.prefill({0: prompt})
    for token in branch:
        steps.append(runner.forward({0: Draft.chain([token])}).at(0, 0))
        runner.commit({0: [0]})
    ways = {"single steps": steps}

    pieces = {1: prompt + branch, 2: prompt[: length // 3], 3: text(11, 2)}
    ways["a prompt in a batch"] = [runner.prefill(pieces).at(1, 0)]
    runner.prefill({4: prompt}, {4: runner.snapshot(2)})
    forward = runner.forward({3: Draft.chain(text(nodes + 3, 3)), 4: tree})
    ways["a tree in a batch, after a reused prefix"] = [forward.at(4, node) for node in path]
    runner.commit({3: [0], 4: path[:-1]})
    ways["a step after a kept path"] = [runner.forward({4: Draft.chain(branch[-1:])}).at(4, 0)]
    return {way: torch.stack(logits) for way, logits in ways.items()}


def differing_ways(ways):
    steps = ways["single steps"]
    return [way for way, logits in ways.items() if not logits.equal(steps[-len(logits) :])]


def assert_same_in_any_pass(backend, length=20, nodes=12):
    """Returns the logits."""
    ways = logits_in_each_way(backend, length, nodes)
    assert not differing_ways(ways)
    assert ways["single steps"].dtype == torch.float32
    return ways["single steps"]


@torch.no_grad()
def plain_logits(model, length=20, nodes=12):
    """Those same logits, from the model's own forward over the whole text."""
    tree, path = tree_and_path(nodes)
    ids = torch.tensor([text(length) + [tree.tokens[node] for node in path]], device=model.device)
    return model(input_ids=ids).logits[0, length:].float()
