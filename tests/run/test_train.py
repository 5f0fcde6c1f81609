"""Whole runs on real Ray and DeepSpeed, with a tiny model."""

import gzip
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import flowbal
from flowbal.evaluation.results import read_results
from tests.support import tiny, wandb_files
from tests.support.runs import Launch, metrics

EXAMPLES = Path(__file__).parents[2] / "examples"
PROMISED = {"reward/mean", "loss", "grad_norm", "response/tokens", "mismatch/logprob_abs", "time/step"}
TERMS = {
    "loss/advantage",
    "hindsight/gain",
    "hindsight/drift",
    "loss/log_z",
    "loss/residual",
    "loss/kl",
    "policy/entropy",
}
TIMES = {"time/wait", "time/learn", "time/sync", "idle/samplers", "idle/learners", "learner/peak_flop_share"}
SECRET = "0123456789abcdef0123456789abcdef01234567"


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    """Three steps from the command line, then a fourth from Python."""
    folder = tmp_path_factory.mktemp("train") / "run"
    evaluation = "eval={every: 2, data: [{source: sums, max_problems: 6}], responses_per_prompt: 2}"
    recipe = tiny.recipe(tiny_model, folder, evaluation, "wandb.project=test", "profile_step=2")
    trace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,bind,sendto", "-o", f"{folder}.net"]
    environment = os.environ | {"WANDB_API_KEY": SECRET, "HF_TOKEN": SECRET}
    with Launch(recipe, wrapper=trace if shutil.which("strace") else (), environment=environment) as launch:
        assert launch.finish() == 0, launch.output
    assert flowbal.train(recipe, "steps=4") == folder
    return folder


def test_metrics_have_each_step_once_with_every_promised_figure(run):
    rows = metrics(run)
    assert [row["step"] for row in rows] == [0, 1, 2, 3, 4]
    assert [row["step"] for row in rows if "eval/accuracy" in row] == [0, 2, 3, 4]
    for row in rows[1:]:
        assert row.keys() >= PROMISED | TERMS | TIMES
        assert row["mismatch/logprob_abs"] < 1e-5
        assert row["response/max_staleness"] == 0
    assert re.search(r"step 2/3  reward \d\.\d+ .* tokens/s  \d:\d\d:\d\d left", run.with_suffix(".log").read_text())


def test_the_folder_holds_recipe_samples_checkpoints_trace_and_model(run):
    assert flowbal.load_recipe(run / "recipe.yaml").versions["format"] == "1"
    assert len((run / "samples" / "step-000004.jsonl").read_text().splitlines()) == 8
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-000003", "step-000004"]
    assert json.loads(gzip.decompress((run / "traces" / "step-000002-rank-0.json.gz").read_bytes()))["traceEvents"]
    trained = load_file(next(run.glob("checkpoints/step-000004/weights-*")))
    assert all(torch.equal(weight, trained[name]) for name, weight in tiny.load(run / "model").named_parameters())
    assert transformers.AutoTokenizer.from_pretrained(run / "model").chat_template == tiny.TEMPLATE


def test_wandb_continues_one_run_on_our_own_step_axis(run):
    """Pitfall 25: an evaluation is logged after its step, and a resumed run starts W&B's counter again."""
    files = sorted(run.glob("wandb/offline-run-*/run-*.wandb"))
    assert [file.name for file in files] == [f"run-{(run / 'wandb-id').read_text()}.wandb"] * 2
    rows = [row for file in files for row in wandb_files.history(file)]
    for key in ("loss", "eval/accuracy", "hindsight/gain", "time/learn"):
        assert {r["step"]: r[key] for r in rows if key in r} == {r["step"]: r[key] for r in metrics(run) if key in r}
    assert sum(row.get("samples._type") == "table-file" for row in rows) == 4
    records = list(wandb_files.records(files[0]))
    assert any(record.metric.step_metric == "step" for record in records)
    assert {"method", "learner"} <= {item.key for record in records for item in record.run.config.update}


def test_no_secret_reaches_the_folder_or_the_log(run):
    files = [path for path in run.parent.rglob("*") if path.is_file() and path.suffix != ".net"]
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []


def test_nothing_is_aimed_beyond_loopback(run):
    if not run.with_suffix(".net").exists():
        pytest.skip("needs strace")
    calls = re.findall(
        r'(?:connect|sendto)\(.*(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', run.with_suffix(".net").read_text()
    )
    assert set() < set(calls) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("learner.lr=0.5", "learner.lr was 0.001, now 0.5"),
        ("method.name=grpo", "method"),
        ("seed=1", "seed was 0, now 1"),
        ("steps=2", "has already trained 4 steps"),
    ],
)
def test_a_changed_recipe_is_refused(run, override, message):
    before = (run / "recipe.yaml").read_text(), metrics(run)
    with pytest.raises(flowbal.InputError, match=message):
        flowbal.train(run / "recipe.yaml", override)
    assert ((run / "recipe.yaml").read_text(), metrics(run)) == before


def test_other_weights_under_the_models_name_are_refused(run, tmp_path):
    with pytest.raises(flowbal.InputError, match=r"model\.name: its weights are not those"):
        flowbal.train(run / "recipe.yaml", f"model.name={tiny.make_model(tmp_path, seed=1)}")


def test_a_finished_run_is_left_as_it_is(run):
    before = (run / "model" / "model.safetensors").stat().st_mtime_ns, metrics(run)
    flowbal.train(run / "recipe.yaml", "learner.workers=2")
    assert ((run / "model" / "model.safetensors").stat().st_mtime_ns, metrics(run)) == before


def test_any_checkpoint_exports_and_overwrites_nothing(run, tmp_path):
    (tmp_path / "model").mkdir()
    inode = (tmp_path / "model").stat().st_ino
    assert flowbal.export(run / "checkpoints" / "step-000003", tmp_path / "model").stat().st_ino == inode
    trained = load_file(next(run.glob("checkpoints/step-000003/weights-*")))
    assert all(torch.equal(weight, trained[name]) for name, weight in tiny.load(tmp_path / "model").named_parameters())
    with pytest.raises(flowbal.InputError, match="not empty"):
        flowbal.export(run, tmp_path)


def test_an_evaluation_continues_and_agrees_with_the_one_in_training(run):
    summary = flowbal.evaluate(run / "checkpoints" / "step-000003", seeds=[0, 1])["sums"]
    path = run / "benchmarks" / "step-000003" / "sums.jsonl"
    whole = {(result.problem_id, result.seed): result for result in read_results(path)}
    assert (summary.problems, summary.seeds, list(summary.pass_at)) == (6, 2, [1, 2])
    assert all(whole[result.problem_id, 0] == result for result in read_results(run / "eval/step-000003/sums.jsonl"))

    kept = path.read_bytes()[: path.stat().st_size // 2]
    path.write_bytes(kept)
    command = [sys.executable, "-m", "flowbal", "eval", str(run / "checkpoints" / "step-000003"), "--seeds", "0,1"]
    assert summary.accuracy.percent() in subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert path.read_bytes().startswith(kept[: kept.rindex(b"\n")])
    assert {(result.problem_id, result.seed): result for result in read_results(path)} == whole
    with pytest.raises(flowbal.InputError, match="other temperature"):
        flowbal.evaluate(run / "checkpoints" / "step-000003", overrides=["eval.temperature=1"])


def test_a_users_own_data_reward_and_method_with_lora(tiny_model, tmp_path):
    from peft import AutoPeftModelForCausalLM

    (tmp_path / "sums.csv").write_text("Question;Answer\n" + "".join(f"{i} + 1?;{i + 1}\n" for i in range(9)))
    (tmp_path / "held.csv").write_text("question,answer\n8 + 1?,9\n7 + 7?,14\n")
    own = [f"data.train={tmp_path / 'sums.csv'}", f"method.name={EXAMPLES / 'custom_method.py'}:Reinforce"]
    evaluation = f"eval={{every: 9, data: [{tmp_path / 'held.csv'}], temperature: 0}}"
    layout = ["model.lora.rank=4", "learner={workers: 2, zero_stage: 3, lr: 0.02}", "cluster.placement=separate"]
    run = flowbal.train(tiny.recipe(tiny_model, tmp_path / "run", *own, *layout, evaluation))
    assert all(row["mismatch/logprob_abs"] < 1e-5 < row["grad_norm"] for row in metrics(run)[1:])

    tokens = torch.arange(5, 30)[None]
    adapted = AutoPeftModelForCausalLM.from_pretrained(run / "model", dtype=torch.float32).eval()(tokens).logits
    merged = tiny.load(flowbal.export(run, tmp_path / "merged"))(tokens).logits
    torch.testing.assert_close(merged, adapted, atol=1e-4, rtol=0)
    assert (merged - tiny.load(tiny_model)(tokens).logits).abs().max() > 0.1

    greedy = ["eval={temperature: 0, max_response_tokens: 12}", f"reward={tiny.REWARD}", "model.dtype=float32"]
    flowbal.evaluate(run / "model", [str(tmp_path / "held.csv")], seeds=[0], output=tmp_path / "eval", overrides=greedy)
    results = (read_results(folder / "held.jsonl") for folder in (tmp_path / "eval", run / "eval" / "step-000003"))
    assert sorted(map(repr, next(results))) == sorted(map(repr, next(results)))


@pytest.mark.parametrize("placement", [pytest.param("shared", marks=pytest.mark.long), "separate"])
def test_staleness_is_bounded_and_each_prompt_trains_once_an_epoch_across_a_stop(tiny_model, tmp_path, placement):
    stale = [
        "deterministic=false",
        "rollout={max_staleness: 2, prompts_per_step: 2, max_response_tokens: 60, max_sequences: 12}",
    ]
    recipe = tiny.recipe(
        tiny_model, tmp_path / "run", *stale, "steps=20", "checkpoint.every=0", f"cluster.placement={placement}"
    )
    with Launch(recipe) as launch:
        launch.after_steps(4)
        for send in (os.kill, os.killpg):  # one request, twice, as `timeout` sends it
            send(launch.driver.pid, signal.SIGTERM if placement == "shared" else signal.SIGINT)
            time.sleep(0.005)
        assert launch.finish() == 1
    stopped = metrics(launch.folder)[-1]["step"]
    assert f"stopped after step {stopped}, which is saved" in launch.output
    assert "Traceback" not in launch.output

    rows = metrics(flowbal.train(recipe))
    assert [row["step"] for row in rows] == list(range(1, 21))
    assert max(row["response/max_staleness"] for row in rows) == 2
    samples = [
        json.loads(line) for path in sorted(launch.folder.glob("samples/*")) for line in path.read_text().splitlines()
    ]
    order = [sample["problem_id"] for sample in samples[::4]]
    assert [len(set(order[start : start + 10])) for start in range(0, 40, 10)] == [10] * 4
