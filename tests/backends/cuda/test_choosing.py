"""Which kernels a model gets: by their check, their tiles' agreement, and their time."""

import json
import math

import pytest
import torch

from hf_hybrid_spec.backends.cuda import choosing, timing
from hf_hybrid_spec.backends.cuda.plan import BANDS, Cover, KernelPlan, band_of
from tests.backends import bits
from tests.backends.cuda.harness import DEVICE, assert_same, build, prompts

pytest.importorskip("triton")
from hf_hybrid_spec.backends.cuda.kernels import projections, sums, tiles
from tests.backends.cuda import test_stand_ins

pytestmark = pytest.mark.kernels
RECURRENT, _, DENSE, ALL = Cover


@pytest.fixture(autouse=True)
def kept_apart(as_on_a_gpu, tmp_path, monkeypatch):
    """Made-up times must not reach the user's cache."""
    monkeypatch.setattr(timing, "release", lambda: str(tmp_path))
    monkeypatch.setattr(choosing, "has_clock", lambda _: True)
    if DEVICE.type == "cpu":
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


def model_in_16_bits(seed=0):
    return build(num_hidden_layers=1, seed=seed).half()


def clock(monkeypatch, times):
    """A cover that has no `times` takes 1 in every band."""

    def seconds(model, passes, width):
        return times.get(passes.plan.covers[0], [1] * 4)[band_of(width)]

    monkeypatch.setattr(timing, "seconds_of_pass", seconds)


def chosen(model, **needs):
    with bits.backend_of(model, "graphs", **{"measured": True, **needs}) as backend:
        return backend._passes.plan, " ".join(backend.use.advice), backend.precision_notice()


def test_a_quarter_more_is_paid_for_the_same_bits_and_the_verdict_lasts(monkeypatch):
    clock(monkeypatch, {ALL: [0.5, 1.25, 1.1, 1.2]})
    model = model_in_16_bits()
    plan, advice, notice = chosen(model)
    assert plan == KernelPlan.always(ALL) and not advice and "does not depend" in notice
    assert chosen(model, is_target=False)[0].covers == (ALL, *[RECURRENT] * 3)
    monkeypatch.setattr(timing, "seconds_of_pass", None)
    assert chosen(model_in_16_bits(seed=1))[0] == plan, "as in a later process"


def test_beyond_that_each_width_gets_the_fastest_and_advice_says_so(monkeypatch):
    clock(monkeypatch, {ALL: [0.5, 1.1, 0.9, 1.3]})
    model = model_in_16_bits()
    plan, advice, notice = chosen(model)
    assert plan.covers == (ALL, RECURRENT, ALL, RECURRENT) and "does not depend" not in notice
    assert "at 1024 tokens, our kernels took 1.30 times as long" in advice
    assert chosen(model, measured=False)[:2] == (KernelPlan.always(ALL), "")
    assert chosen(model, fast=False)[0] == KernelPlan.always(RECURRENT)


@pytest.mark.slow
def test_the_librarys_four_bit_kernel_stays_wherever_it_is_faster(monkeypatch, tmp_path):
    clock(monkeypatch, {ALL: [0.3, 0.4, 0.8, 0.95], DENSE: [0.9] * 4})
    plan, advice, _ = chosen(test_stand_ins.in_four_bits(tmp_path / "model"))
    assert plan.covers == (ALL, ALL, ALL, DENSE)
    assert "at 1024 tokens, the 4-bit kernel of bitsandbytes was faster" in advice


@pytest.mark.slow
def test_real_passes_are_timed_and_a_damaged_record_is_made_again(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    for module in timing, choosing:
        monkeypatch.setattr(module, "WIDTHS", (1, 2, 3, 17))
    monkeypatch.setattr(timing, "_ROUNDS", 1)
    for _ in range(2):
        chosen(model_in_16_bits())
        (record,) = tmp_path.glob("*/times.json")
        assert all(
            0 < time < math.inf for times in json.loads(record.read_text()) for time in times
        )
        record.write_text("[[1")


@pytest.mark.slow
@pytest.mark.skipif(DEVICE.type == "cuda", reason="it breaks the interpreter")
def test_tiles_that_disagree_with_most_are_not_used(monkeypatch):
    test_stand_ins.break_the_matmuls(monkeypatch)  # as if a GPU's wide instruction differed
    with bits.backend_of(build(num_hidden_layers=1), "graphs") as backend:
        assert backend._passes.plan == KernelPlan.always(ALL, (1, 1, 2, 3))
        bits.assert_same_in_any_pass(backend)


def test_tiles_that_fail_are_not_used(monkeypatch):
    def tile_for(processors, band, *args, **kwargs):
        return 1 / 0 if band == 3 else tiles.tile_for(processors, band, *args, **kwargs)

    monkeypatch.setattr(projections, "tile_for", tile_for)
    assert chosen(model_in_16_bits(), measured=False)[:2] == (
        KernelPlan.always(ALL, (0, 1, 2, 2)),
        "",
    )


def test_a_wrong_stand_in_costs_only_the_same_bits(monkeypatch):
    monkeypatch.setattr(sums, "normalized", lambda inputs, *_: inputs)
    assert_same(build(num_hidden_layers=1), prompts(9), max_new_tokens=12)
    plan, advice, _ = chosen(model_in_16_bits())
    assert plan == KernelPlan.always(RECURRENT) and "failed their check" in advice


@pytest.mark.parametrize("processors", [(58, 99), (132, 227)])
def test_tiles_keep_a_gpu_busy_within_its_shared_memory(processors):
    number, kilobytes = processors
    for band in BANDS:
        tile = tiles.tile_for(tiles.Processors(number, 1024 * kilobytes), band, 4096, torch.float16)
        assert tiles.TYPICAL_ROWS[band] // tile.rows * 4096 // tile.columns >= 0.9 * number
        assert (tile.rows + tile.columns) * tile.depth * 2 * tile.stages < 1024 * kilobytes
