"""Step-wise methods through real samplers, and whole runs on real Ray and DeepSpeed."""

import asyncio
import json
import re

import pytest
import torch

import flowbal
from flowbal.cli import main
from flowbal.evaluation.results import Attempt, Result, append_result, read_results, summarize
from flowbal.evaluation.runner import start_evaluation
from flowbal.recipe.loader import dump_recipe, load_recipe
from flowbal.rollout.pool import SamplerPool
from flowbal.rollout.steps.oracle import Oracle, Query
from flowbal.rollout.steps.walker import Walker
from flowbal.rollout.worker import Sampler
from flowbal.run.inputs import read_inputs
from flowbal.tasks.steps import solution_in
from tests.steps.support import LORA
from tests.support import tiny
from tests.support.runs import Launch, metrics, outcome


def make_recipe(model, output, *overrides, task="blocksworld", subset="2-step"):
    source = {"source": task, "subset": subset if task == "blocksworld" else None, "max_problems": 3}
    settings = tiny.settings(model, output) | {
        "data": {"train": source},
        "reward": "math",
        "method": {"name": "for"},
        "task": {"shots": 0, "max_step_tokens": 6},
        "rollout": {"prompts_per_step": 2, "responses_per_prompt": 3, "max_prompt_tokens": 1500},
        "eval": {"every": 99, "data": [source], "responses_per_prompt": 4, "temperature": 1},
    }
    return load_recipe(settings, [LORA, *overrides])


async def local_pool(recipe, inputs):
    pool, sampler = SamplerPool(1, 256, True), Sampler(recipe, inputs.files, inputs.limits, "cpu", True)
    await sampler.finish_update(0, None)
    pool.enlist(0, sampler)
    return pool


def test_each_distinct_query_is_asked_once_and_has_the_models_log_prob(tiny_model):
    recipe = make_recipe(tiny_model, "unused")
    inputs, sent = read_inputs(recipe), []
    queries = [Query("State: a:", "pick up"), Query("State: a:", "put"), Query("State: b:", "put", reference=True)]

    def plan():
        return [(yield queries + queries[:1]), (yield [*queries, Query("State: c:", "x", reference=True)])]

    async def ask():
        pool = await local_pool(recipe, inputs)
        sample = pool.sample
        pool.sample = lambda jobs: sent.append(len(jobs[0])) or sample(jobs)
        oracle = Oracle(inputs.prompter, pool, 99, 0, {Query("State: c:", "x").key(): -7})
        return await oracle.run(plan()), oracle.findings

    (first, second), findings = asyncio.run(ask())
    assert (sent, first[3], second, findings) == ([3], first[0], [*first[:3], -7], {queries[2].key(): first[2]})
    ids = torch.tensor(inputs.prompter.tokenizer("State: a: pick up\n").input_ids)
    expected = tiny.load(tiny_model)(ids[None, :-1]).logits[0].log_softmax(-1)[range(-9, 0), ids[-9:]]
    assert first[0] == pytest.approx(expected.sum().item(), abs=1e-4)


@pytest.mark.parametrize(
    ("task", "overrides", "attempts"),
    [
        ("blocksworld", ["method={name: cot, shots: 1}"], 4),
        ("blocksworld", ["method={name: tot, search: dfs}"], 1),
        ("blocksworld", ["task.transitions=predicted"], 4),
        ("game24", ["method={name: tot, beam: 1}"], 1),
        ("game24", ["method.name=random"], 4),
        ("prontoqa", ["method={name: rap, iterations: 2}"], 1),
        ("prontoqa", [], 4),
    ],
)
def test_policies_and_searches_are_evaluated_and_judged_by_the_rules(tiny_model, tmp_path, task, overrides, attempts):
    recipe = make_recipe(tiny_model, "unused", *overrides, task=task)
    inputs = read_inputs(recipe)

    async def evaluate():
        await asyncio.gather(*start_evaluation(inputs.evals[0], [0], tmp_path, await local_pool(recipe, inputs), None))

    asyncio.run(evaluate())
    results = read_results(inputs.evals[0].path(tmp_path))
    for problem, result in zip(inputs.evals[0].problems, results, strict=True):
        assert [own.solution for own in result.attempts] == [solution_in(own.text, problem) for own in result.attempts]
        assert (len(result.attempts), result.seconds > 0, 0 < result.chance < 1) == (attempts, True, True)
        assert (result.prediction in ("True", "False")) == (task == "prontoqa")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.lora=null"], "model.lora: required"),
        (["data.train=sums"], "for needs a step-wise task, which sums is not"),
        (["data.train=game24", "task.transitions=predicted"], "the states of Game24 cannot be predicted"),
        (["method.name=cot", "eval.data=[]"], "cot trains nothing, so it needs eval.data"),
        (["data.train=prontoqa", "task.reference_weight=1"], "PrOntoQA's reward has no reference_weight"),
        (["rollout.temperature=0.7"], "see method.temperature"),
        (["data.train.subset=3-step"], "its subsets are 2-step, 4-step"),
    ],
)
def test_what_cannot_work_is_refused_before_any_worker_starts(tiny_model, overrides, message):
    with pytest.raises(flowbal.InputError, match=re.escape(message)):
        read_inputs(make_recipe(tiny_model, "unused", *overrides))


def test_a_run_that_is_killed_resumes_exactly_with_its_buffers_and_waiting_groups(tiny_model, tmp_path):
    overrides = "steps=8", "method={star_steps: 1, replay: 0.6, loss: balance}", "rollout.max_staleness=1"
    unbroken = flowbal.train(make_recipe(tiny_model, tmp_path / "unbroken", *overrides))
    recipe = make_recipe(tiny_model, tmp_path / "killed", *overrides)
    with Launch(recipe) as launch:
        launch.after_steps(5)
    resumed = flowbal.train(recipe)
    assert outcome(resumed) == outcome(unbroken)
    memories = [json.loads((run / "checkpoints/step-000008/memory.json").read_text()) for run in (resumed, unbroken)]
    assert memories[0] == memories[1]
    assert (len(memories[0]["buffers"]), bool(memories[0]["reference"])) == (3, True)
    rows = metrics(resumed)
    assert any(row["trajectory/replayed_share"] for row in rows[6:])
    assert rows[1]["mismatch/logprob_abs"] < 1e-5
    assert rows[-1]["eval/accuracy"] == rows[-1]["eval/blocksworld-2-step/pass@4"]


@pytest.mark.long
def test_flow_of_reasoning_through_vllm(tiny_model, tmp_path):
    overrides = "rollout.engine=vllm", "learner.lr=0.02", "method={replay: 0, epsilon: 0.6}", "eval.every=0"
    rows = metrics(flowbal.train(make_recipe(tiny_model, tmp_path / "vllm", *overrides, "cluster.max_restarts=0")))
    assert all(row["mismatch/logprob_abs"] < 1e-3 and row["grad_norm"] > 0 for row in rows)
    # The reference's scores must be the model's without its adapter, even in the last step.
    recipe, model = make_recipe(tiny_model, "unused"), tiny.load(tiny_model)
    inputs = read_inputs(recipe)
    kept = json.loads((tmp_path / "vllm/checkpoints/step-000003/memory.json").read_text())["reference"]
    compared = 0
    for walker in (Walker(problem, recipe) for problem in inputs.stream.problems):
        for first in walker.environment.options(walker.start):
            walk = walker.environment.take(walker.start, first)
            for query in (Query(walker.prompts.action(walk), action) for action in walker.environment.options(walk)):
                ids, length = torch.tensor(inputs.prompter.plain(f"{query.prompt} {query.line}\n")), len(query.line) + 2
                logprobs = model(ids[None, :-1].long()).logits[0].log_softmax(-1)[range(-length, 0), ids[-length:]]
                assert kept.get(query.key(), logprobs.sum().item()) == pytest.approx(logprobs.sum().item(), abs=1e-3)
                compared += query.key() in kept
    assert compared > 5


@pytest.mark.long
def test_an_untrained_baseline_is_a_run_like_any_other(tiny_model, tmp_path, capsys):
    recipe = make_recipe(tiny_model, tmp_path / "run", "method.name=random")
    assert [row["step"] for row in metrics(flowbal.train(recipe))] == [0]
    assert not (tmp_path / "run" / "logs" / "learner-0.log").exists()
    written = (tmp_path / "run" / "metrics.jsonl").stat().st_mtime_ns
    assert (flowbal.train(recipe) / "metrics.jsonl").stat().st_mtime_ns == written
    with pytest.raises(flowbal.InputError, match="holds a run with other settings"):
        flowbal.train(recipe, "method.name=tot")
    assert main(["eval", str(tmp_path / "run"), "--seeds", "0", "method.name=rap"]) == 0
    assert "seconds_per_solution" in capsys.readouterr().out


def write_run(folder, recipe, sets):
    """`sets` has, for each name, the environment and each problem's solutions (None for a failure)."""
    folder.mkdir()
    (folder / "recipe.yaml").write_text(dump_recipe(recipe))
    (folder / "metrics.jsonl").write_text(json.dumps({"step": recipe.steps, "eval/accuracy": 0}) + "\n")
    for name, (environment, problems) in sets.items():
        for number, solutions in enumerate(problems):
            attempts = [Attempt("", bool(solution), 1, True, solution) for solution in solutions]
            label = "True" if environment == "prontoqa" else None
            result = Result(str(number), str(number), "True", 0, attempts, environment, 0.5, label, 0.25)
            append_result(folder / "eval" / f"step-{recipe.steps:06}" / f"{name}.jsonl", result)


def test_compare_makes_a_table_for_each_task_with_one_row_for_a_method(tmp_path):
    found, searched = [["a", "b"], ["a", "a"], [None, "a"], [None, None]], [["a"], [None], [None], [None]]
    for name in ("step_2", "step_4"):
        forms = {"for": ([], found), "local": (["method.local_search_tries=0"], found[2:])}
        for form, (overrides, problems) in (forms | {"tot": (["method.name=tot"], searched)}).items():
            recipe = make_recipe("m", "unused", f"data.train={name}.json", *overrides)
            if (form, name) != ("local", "step_2"):
                write_run(tmp_path / f"{form}-{name}", recipe, {name: ("blocksworld", problems)})
    write_run(tmp_path / "proofs", make_recipe("m", "unused", task="prontoqa"), {"ood": ("prontoqa", found)})
    tables = {section.title: section.rows for section in flowbal.compare(tmp_path).sections}
    assert tables == {
        "blocksworld": [
            ["Method", "step_2", "step_4", "seconds (step_4)"],
            ["for", "75.00 (1.33)", "75.00 (1.33)", "0.25"],
            ["tot", "25.00", "25.00", "0.25"],
            ["for local_search_tries=0", "n/a", "50.00 (1.00)", "0.25"],
            ["uniform policy, exact", "75.00", "75.00", ""],
        ],
        "prontoqa": [
            ["Method", "ood prediction", "ood proof", "seconds (ood)"],
            ["for", "100.00", "75.00", "0.25"],
            ["uniform policy, exact", "", "75.00", ""],
        ],
    }
    summary = summarize(read_results(tmp_path / "for-step_2/eval/step-000003/step_2.jsonl"))
    assert (summary.accuracy.mean, summary.pass_at[1].mean) == (0.75, 0.625)
