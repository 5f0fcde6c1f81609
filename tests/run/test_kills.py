"""SIGKILLs at random moments. Every run must end bit for bit as an unbroken one does (pitfalls 19 to 21 and 27)."""

import random
import time
from collections import Counter

import pytest

import flowbal
from tests.support import tiny
from tests.support.runs import Launch, metrics, outcome

ROLES = ["driver", "learner", "sampler", "grader"]
CASES = {
    "flowbalance": ["learner={workers: 2, zero_stage: 3, updates_per_step: 2}", "cluster.placement=separate"],
    "grpo": ["rollout.workers=2"],
    "rlsd": ["method.teacher_refresh_steps=3", "rollout.max_staleness=1"],
    "opsd": ["model.lora.rank=4", "method.kl_cap=null", "hindsight.context=answer"],
    "flowrl": ["model.dtype=bfloat16", "learner.zero_stage=1"],
}


def make_recipe(model, folder, method, steps):
    common = [f"steps={steps}", "checkpoint={every: 2, keep: 1}", "cluster.max_restarts=20", f"method.name={method}"]
    return tiny.recipe(
        model, folder, *common, "eval={every: 3, data: [{source: sums, max_problems: 4}]}", *CASES[method]
    )


def run_through_kills(recipe, kills, chance):
    """`kills` are pairs of a role and a moment: in a step, in a save, or while the run starts or recovers."""
    kills = list(kills)
    while True:
        with Launch(recipe) as launch:
            while kills:
                role, moment = kills.pop(0)
                if moment == "start":
                    time.sleep(chance.uniform(0, 6))
                else:
                    launch.after_steps(1)
                    time.sleep(chance.uniform(0, 0.15))
                victim = launch.until(lambda role=role: launch.process(role, 0))
                if moment == "save":
                    launch.until(lambda: any(launch.folder.glob("checkpoints/.step-*")), pause=0.0005)
                    time.sleep(chance.uniform(0, 0.01))
                victim.kill()
                if role == "driver":
                    assert launch.finish() == -9
                    break
            else:
                assert launch.finish() == 0, launch.output
                return


def check(model, folder, method, kills, chance):
    steps = 4 * len(kills) + 4
    unbroken = flowbal.train(make_recipe(model, folder / "unbroken", method, steps))
    run_through_kills(make_recipe(model, folder / "broken", method, steps), kills, chance)
    assert outcome(folder / "broken") == outcome(unbroken)
    assert [row["step"] for row in metrics(unbroken)] == list(range(steps + 1))
    assert any(row["grad_norm"] for row in metrics(unbroken)[1:])
    assert [path.name for path in (folder / "broken" / "checkpoints").iterdir()] == [f"step-{steps:06}"]


def test_one_kill_of_each_role(tiny_model, tmp_path):
    kills = [("grader", "step"), ("sampler", "step"), ("learner", "save"), ("driver", "save")]
    check(tiny_model, tmp_path, "rlsd", kills, random.Random(0))


@pytest.mark.long
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("method", CASES)
def test_ten_kills_for_each_method(tiny_model, tmp_path, method):
    chance = random.Random(method)
    roles = ROLES * 2 + chance.sample(ROLES, 2)
    chance.shuffle(roles)
    kills = [(role, chance.choice(["step", "step", "save", "save", "start"])) for role in roles]
    check(tiny_model, tmp_path, method, kills, chance)
    print(f"\n{method}: identical after {dict(Counter(kills))}")
