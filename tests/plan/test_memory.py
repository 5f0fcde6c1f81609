"""The plan's learner memory, against real DeepSpeed ranks."""

import pytest

from benchmarks.memory import make_model, planned_and_measured
from flowbal.learner import engine, head, memory, probe
from flowbal.rollout.embedded import MAX_CACHE_BYTES
from flowbal.run.estimate import EMBEDDED_CACHE_BYTES
from tests.support.ranks import Ranks


@pytest.fixture(scope="module")
def ranks():
    yield (started := Ranks(2))
    started.close()


@pytest.mark.parametrize("setup", ["ZeRO-1", "ZeRO-2, LoRA", "ZeRO-3, recomputed"])
def test_the_plan_is_within_15_percent_of_the_peak(ranks, setup, tmp_path):
    planned, measured = planned_and_measured(ranks, make_model(tmp_path, "5M"), setup)
    assert planned == pytest.approx(measured, rel=0.15)


def test_the_plan_has_the_workers_constants():
    assert (memory.CHUNK_LOGITS, memory.MAX_BUCKET_VALUES) == (head.CHUNK_LOGITS, engine.MAX_BUCKET_VALUES)
    assert (memory.USABLE_SHARE, memory.SLEEPING_SAMPLER_BYTES) == (probe.USABLE_SHARE, probe.SLEEPING_SAMPLER_BYTES)
    assert (memory.CPU_CACHE_LOGITS, EMBEDDED_CACHE_BYTES) == (head.CPU_CACHE_LOGITS, MAX_CACHE_BYTES)
