import asyncio
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from flowbal.errors import InputError, RunError
from flowbal.recipe.schema import Grading
from flowbal.records import Problem
from flowbal.tasks.grading.pool import GraderPool
from flowbal.tasks.grading.rewards import check_reward

OBEDIENT = f"{Path(__file__).with_name('rewards.py')}:obedient"
SEVEN = Problem("p7", "3 + 4?", "7")


@pytest.fixture
def problem(tmp_path):
    return Problem("p7", str(tmp_path / "pid"), "7")


def grade(reward, texts, problem, **settings):
    async def run():
        with GraderPool(reward, Grading(**{"workers": 1} | settings)) as pool:
            return await pool.grade(texts, problem), pool

    return asyncio.run(run())


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


def busy_worker(problem):
    path = Path(problem.problem)
    return int(eventually(lambda: path.exists() and path.read_text()))


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_math_on_another_thread_survives_a_runaway_and_huge_responses():
    units = ["\\boxed{", "{", "1", " ", "\n", "Answer: ", "\\boxed{1}, ", "#### ", "$$", "\\[", "*"]
    huge = [prefix + unit * (2**20 // len(unit)) + "}" for unit in units for prefix in ("\\boxed{", "Answer: ")]
    texts = [r"\boxed{\sqrt{49}}", r"\boxed{9^{9^{9^9}}}", r"\boxed{14/2}", "x " * 2**19 + r"\boxed{7}", *huge]
    with ThreadPoolExecutor() as threads:
        rewards, pool = threads.submit(grade, "math", texts, SEVEN, timeout_seconds=1.5).result()
    assert rewards == [1, 0, 1, 1] + [0] * len(huge)
    assert (pool.timeouts, pool.restarts) == (1, 1)


@pytest.mark.parametrize("runaway", ["spin", "sleep"])
def test_a_runaway_costs_only_its_own_reward(problem, runaway):
    rewards, pool = grade(OBEDIENT, ["bool", runaway, "numpy"], problem, timeout_seconds=0.3)
    assert rewards == [1, 0, 0.25]
    assert (pool.timeouts, pool.restarts) == (1, 1)


def test_neither_slow_loading_nor_a_blocked_loop_trips_the_limit(tmp_path):
    (tmp_path / "slow.py").write_text("import time\ntime.sleep(0.5)\ndef reward(response, problem): return 1")

    async def run():
        with GraderPool(f"{tmp_path}/slow.py:reward", Grading(workers=1, timeout_seconds=0.2)) as pool:
            grading = asyncio.ensure_future(pool.grade(["a"], SEVEN))
            await asyncio.sleep(0)
            time.sleep(1)
            return await grading

    assert asyncio.run(run()) == [1]


@pytest.mark.skipif(sys.platform != "linux", reason="needs sched_setaffinity")
def test_waiting_for_a_core_does_not_trip_the_limit(tmp_path):
    (tmp_path / "crowded.py").write_text("""
import os, time
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
def reward(response, problem):
    end = time.process_time() + 0.2
    while time.process_time() < end:
        pass
    return 1
""")
    rewards, _ = grade(f"{tmp_path}/crowded.py:reward", ["a"] * 5, SEVEN, workers=5, timeout_seconds=0.5)
    assert rewards == [1] * 5


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_worker_is_replaced_and_its_work_repeated(problem, blow):
    with GraderPool(OBEDIENT, Grading(workers=1, timeout_seconds=60)) as pool:
        future = pool.submit("stall once", problem)
        os.kill(busy_worker(problem), blow)
        assert future.result() == 0.5
        assert (pool.timeouts, pool.restarts) == (0, 1)


def test_errors_are_not_wrong_answers(problem):
    messages = {
        "raise": r"(?s)problem p7.*in obedient.*KeyError: 'a bug'",
        "exit": "SystemExit",
        "nan": "returned nan on problem p7",
        "none": "returned None",
        "text": "returned '1'",
        "die": "died 5 times on problem p7.*status 3",
    }
    with GraderPool(OBEDIENT, Grading(workers=1)) as pool:
        for response, message in messages.items():
            with pytest.raises(RunError, match=message):
                pool.submit(response, problem).result()
        assert pool.submit("bool", problem).result() == 1


def test_many_callers_get_their_own_rewards_though_some_cancel():
    async def run():
        with GraderPool("last_number", Grading(workers=2)) as pool:
            texts = [str(number) for number in range(8)]
            tasks = [asyncio.create_task(pool.grade(texts, Problem("p", "", str(n % 8)))) for n in range(60)]
            await tasks[0]
            for task in tasks[1::2]:
                task.cancel()
            return await asyncio.gather(*tasks[::2])

    assert asyncio.run(run()) == [[float(index == n % 8) for index in range(8)] for n in range(0, 60, 2)]


def test_leaving_the_pool_ends_a_stuck_worker(problem):
    with GraderPool(OBEDIENT, Grading(workers=1, timeout_seconds=600)) as pool:
        pool.submit("spin", problem)
        worker = busy_worker(problem)
        assert os.getsid(worker) == worker  # out of the reach of Ctrl-C
    assert is_gone(worker)


@pytest.mark.skipif(sys.platform != "linux", reason="needs PR_SET_PDEATHSIG")
def test_a_stuck_worker_dies_with_its_parent(problem):
    script = f"""
from flowbal.tasks.grading.pool import GraderPool, Grading, Problem
with GraderPool({OBEDIENT!r}, Grading(workers=1, timeout_seconds=600)) as pool:
    pool.submit("spin", {problem!r}).result()
"""
    with subprocess.Popen([sys.executable, "-c", script]) as parent:
        try:
            worker = busy_worker(problem)
        finally:
            parent.kill()
    eventually(lambda: is_gone(worker))


def test_a_reward_that_cannot_load_is_an_input_error():
    async def run():
        with GraderPool(OBEDIENT + "_typo", Grading(workers=1)) as pool:
            with pytest.raises(InputError, match="reward: cannot load"):
                await pool.ready()
            with pytest.raises(InputError, match="reward: cannot load"):
                await pool.grade(["a"], SEVEN)

    asyncio.run(run())


@pytest.mark.parametrize(
    ("reward", "message"),
    [("maths", "did you mean math"), ("a.py", "file.py:function"), ("no.py:f", "no such file"), ("no.no:f", "module")],
)
def test_bad_reward_names(reward, message):
    with pytest.raises(InputError, match=f"^reward: .*{message}"):
        check_reward(reward)


def test_checking_a_reward_runs_no_code(tmp_path):
    (tmp_path / "mine.py").write_text("raise SystemExit")
    check_reward(f"{tmp_path}/mine.py:reward")


def test_last_number_workers_stay_light():
    script = "import sys, flowbal.tasks.grading.worker as w; w.load_reward('last_number'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"sympy", "pydantic", "numpy"} & set(modules)


def test_a_reward_with_another_frameworks_signature_is_refused_when_it_loads(tmp_path):
    (tmp_path / "r.py").write_text("def score(data_source, solution_str, ground_truth): return 1")
    pool = GraderPool(f"{tmp_path}/r.py:score", Grading(workers=1))
    with pool, pytest.raises(InputError, match=r"must take \(response, problem\)"):
        asyncio.run(pool.ready())
