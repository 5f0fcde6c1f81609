"""The plan's learner memory, against real DeepSpeed ranks."""

import pytest

from benchmarks.memory import make_model, planned_and_measured
from tests.support.ranks import Ranks


@pytest.fixture(scope="module")
def ranks():
    yield (started := Ranks(2))
    started.close()


@pytest.mark.parametrize("setup", ["ZeRO-1", "ZeRO-2, LoRA", "ZeRO-3, recomputed"])
def test_the_plan_is_within_15_percent_of_the_peak(ranks, setup, tmp_path):
    planned, measured = planned_and_measured(ranks, make_model(tmp_path, "5M"), setup)
    assert planned == pytest.approx(measured, rel=0.15)
