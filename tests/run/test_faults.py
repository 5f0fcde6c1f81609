"""Hangs, repeated failures, full disks, outages and rival runs."""

import os
import resource
import socket
from pathlib import Path

import pytest

import flowbal
from flowbal.run.checkpoints import Checkpoints
from flowbal.run.dashboard import Dashboard
from flowbal.run.folder import RunFolder
from tests.support import tiny
from tests.support.runs import Launch, metrics

SABOTEUR = f"{Path(tiny.__file__).with_name('saboteur.py')}:Saboteur"


def sabotaged(model, folder, plan, *overrides):
    return tiny.recipe(
        model, folder, f"method={{name: {SABOTEUR}, options: {{folder: {folder}, plan: {plan}}}}}", *overrides
    )


@pytest.mark.long
def test_a_hang_trips_the_deadline_and_repeated_failure_shows_the_first_error(tiny_model, tmp_path):
    limits = "cluster={hang_timeout_seconds: 10, max_restarts: 1}"
    recipe = sabotaged(tiny_model, tmp_path / "run", "{step2: hang, step3: crash}", limits)
    with Launch(recipe) as launch:
        launch.after_steps(1)
        with pytest.raises(flowbal.InputError, match="another process is writing"):
            flowbal.train(recipe)
        assert launch.finish() == 1
    assert "no worker has answered for 10 s" in launch.output
    assert [row["step"] for row in metrics(launch.folder)] == [1, 2]
    first_crash = (launch.folder / "seen.txt").read_text().split().index("3") + 1
    assert f"flowbal: learner 0 failed: RuntimeError: crash number {first_crash} " in launch.output
    assert "Traceback" not in launch.output


def test_a_full_disk_leaves_the_last_checkpoint_whole(tiny_model, tmp_path):
    with Launch(tiny.recipe(tiny_model, tmp_path / "run", "steps=500", "checkpoint.keep=1")) as launch:
        launch.after_steps(2)
        launch.process("learner").rlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))  # writes fail as on a full disk
        assert launch.finish() == 1
    assert "cannot write" in launch.output
    assert "Traceback" not in launch.output
    newest = Checkpoints(launch.folder / "checkpoints").newest()
    assert list(newest.path.parent.iterdir()) == [newest.path]
    assert tiny.load(flowbal.export(launch.folder, tmp_path / "model")).config.model_type == "qwen3"


def test_a_failing_reward_saves_what_was_learned(tiny_model, tmp_path):
    reward = "calls = iter(range(2 * 16))\ndef reward(response, problem):\n    return next(calls) % 2"
    (tmp_path / "reward.py").write_text(reward)
    overrides = [f"reward={tmp_path / 'reward.py'}:reward", "grading.workers=1", "checkpoint.every=0"]
    with pytest.raises(flowbal.RunError, match="StopIteration"):
        flowbal.train(tiny.recipe(tiny_model, tmp_path / "run", *overrides))
    assert Checkpoints(tmp_path / "run" / "checkpoints").newest().step == 2


def test_a_wandb_outage_holds_nothing_up_and_loses_nothing(tmp_path, monkeypatch, caplog):
    import wandb

    from tests.support import wandb_files

    with socket.create_server(("127.0.0.1", 0)) as silent:  # it takes connections, and never answers
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setattr("flowbal.run.dashboard.CONNECT_SECONDS", 2)
        wandb.teardown()
        with Dashboard(tiny.recipe(tmp_path, tmp_path, "wandb={project: test, mode: online}")) as dashboard:
            dashboard.log(1, {"loss": 0.5})
            assert not list(tmp_path.glob("wandb/offline-run-*"))
        wandb.teardown()
    assert wandb_files.history(next(tmp_path.glob("wandb/offline-run-*/*.wandb")))[0]["loss"] == 0.5


@pytest.mark.parametrize("survived", range(14))
def test_a_kill_at_each_stage_of_a_save_leaves_a_whole_checkpoint(tmp_path, monkeypatch, survived):
    """Pitfall 21. The process dies at its n-th change to the disk, with no chance to tidy up."""
    recipe, checkpoints = tiny.recipe(tmp_path, tmp_path, "checkpoint.keep=1"), Checkpoints(tmp_path / "checkpoints")

    def save(step):
        with checkpoints.saving(step, recipe, {}, [], {}) as draft:
            (draft / "weights").write_text(str(step))

    save(1)
    if (child := os.fork()) == 0:
        changes = iter(range(99))
        for name in ("fsync", "rename", "unlink", "rmdir"):
            real = getattr(os, name)
            setattr(os, name, lambda *a, real=real, **k: os._exit(0) if next(changes) == survived else real(*a, **k))
        save(2)
        os._exit(0)
    os.waitpid(child, 0)
    newest = checkpoints.newest()
    assert (newest.path / "weights").read_text() == str(newest.step)
    save(3)
    assert [path.name for path in checkpoints.path.iterdir()] == ["step-000003"]


def test_a_damaged_checkpoint_is_named(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    with checkpoints.saving(1, tiny.recipe(tmp_path, tmp_path), {}, [], {}) as draft:
        (draft / "weights").write_text("whole")
    (tmp_path / "step-000001" / "weights").write_text("cut")
    with pytest.raises(flowbal.InputError, match=r"step-000001 is damaged \(weights\)"):
        checkpoints.newest()


def test_a_folder_of_the_users_is_left_alone(tiny_model, tmp_path):
    (tmp_path / "recipe.yaml").write_text("my: notes")
    with pytest.raises(flowbal.InputError, match="is not a run's folder"):
        flowbal.train(tiny.recipe(tiny_model, tmp_path))
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("recipe.yaml", "my: notes")]


def test_a_model_whose_checkpoints_are_gone_is_left_alone(tiny_model, tmp_path):
    recipe = RunFolder(tmp_path).write_recipe(tiny.recipe(tiny_model, tmp_path))
    (tmp_path / "model").mkdir()
    with pytest.raises(flowbal.InputError, match="model is not the model of a checkpoint there"):
        flowbal.train(recipe)
