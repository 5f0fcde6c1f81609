"""`flowbal train`: checks the recipe and its folder, then runs the loop until it ends, through any faults."""

import logging
from pathlib import Path
from typing import Any

from flowbal.errors import RunError
from flowbal.recipe.loader import RecipeLike, load_recipe
from flowbal.recipe.schema import Recipe
from flowbal.run.export import exported_step, write_model
from flowbal.run.folder import RunFolder, locked
from flowbal.run.inputs import pin_files, read_inputs
from flowbal.run.plan import check_fit
from flowbal.run.watch import Watch
from flowbal.tasks.grading.pool import GraderPool
from flowbal.tasks.stream import fingerprint

log = logging.getLogger(__name__)


def train(recipe: RecipeLike, *overrides: str) -> Path:
    """Trains or resumes a recipe, and returns the run's folder. `overrides` are `key=value`."""
    settings = pin_files(load_recipe(recipe, overrides))
    folder = RunFolder(Path(settings.output_dir))
    folder.check(settings)  # before the lock, whose file has no place in a folder of the user's
    with locked(folder.path, "output_dir"):
        try:
            if not _is_trained(settings, folder):
                _train(settings, folder)
            if (checkpoint := folder.checkpoints.newest()) is None:
                log.info("%s trains nothing; its results are in %s", settings.method.name, folder.eval_folder(0))
                return folder.path
            if exported_step(folder.model) != checkpoint.step:
                write_model(checkpoint, folder.model, merge=False, base=settings.model.name)
        except OSError as error:
            raise RunError(f"{error}. The last checkpoint is whole; the same command resumes") from error
    log.info("the trained model is in %s", folder.model)
    return folder.path


def _is_trained(recipe: Recipe, folder: RunFolder) -> bool:
    checkpoint, earlier = folder.checkpoints.newest(), folder.recipe()
    if earlier is None or (checkpoint.step if checkpoint else 0) < recipe.steps:
        return False
    # Under another name, the model and the problems have yet to show that they are the same.
    if (earlier.model.name, earlier.data.train.source) != (recipe.model.name, recipe.data.train.source):
        return False
    if earlier.steps != recipe.steps:  # later steps' records have to go, and the recipe has to say so
        return False
    wants_eval = recipe.eval.every and recipe.eval.data
    return not wants_eval or folder.is_evaluated(recipe.steps)


def _train(recipe: Recipe, folder: RunFolder) -> None:
    with GraderPool(recipe.reward, recipe.grading) as graders:
        inputs = read_inputs(recipe)
        fingerprints = {"model.name": inputs.files.fingerprint(), "data.train": fingerprint(inputs.stream.problems)}
        if checkpoint := folder.checkpoints.newest():
            checkpoint.check(fingerprints)
        recipe = folder.write_recipe(recipe)

        # Ray takes a second to import, which a bad recipe should not have to wait for.
        from flowbal.rollout.groups import Rollouts
        from flowbal.rollout.steps.exploring import Memory
        from flowbal.rollout.steps.groups import StepRollouts
        from flowbal.run.cluster import connect
        from flowbal.run.dashboard import Dashboard
        from flowbal.run.fleet import Fleet
        from flowbal.run.loop import Loop
        from flowbal.tasks.hindsight import HindsightPrompter

        def make_rollouts(fleet: Fleet, memory: dict[str, Any]) -> Rollouts:
            stream, prompter, limits = inputs.stream, inputs.prompter, inputs.limits
            if recipe.stepwise:
                extras: dict[str, Any] = {"prompter": prompter, "max_tokens": limits.sampler_tokens}
                return StepRollouts(recipe, stream, fleet.pool, graders, found=Memory(**memory), **extras)
            teacher = HindsightPrompter(
                prompter, recipe.hindsight, limits.hindsight_tokens, fleet.traits["own_context"]
            )
            return Rollouts(recipe, stream, fleet.pool, graders, teacher if fleet.traits["uses_hindsight"] else None)

        async def attempt() -> None:
            await graders.ready()
            checkpoint = folder.checkpoints.newest()
            step = checkpoint.step if checkpoint else 0
            folder.rewind(step if checkpoint else None)
            fleet = Fleet(recipe, inputs.files, inputs.limits, connection, watch, learners)
            if learners:
                check_fit(fleet.recipe, inputs.files.shape, inputs.limits, fleet.layout, connection.gpu_bytes)
            log.info("%s at step %d: %s", "resuming" if checkpoint else "starting", step, fleet.describe())
            async with fleet.started(folder.path / "logs", step, checkpoint.path if checkpoint else None):
                rollouts = make_rollouts(fleet, checkpoint.memory() if checkpoint else {})
                rollouts.restore(checkpoint.waiting_groups() if checkpoint else [])
                await Loop(recipe, inputs, fleet, rollouts, folder, dashboard, fingerprints, step, step).run()

        watch, learners = Watch(recipe.cluster.max_restarts), recipe.learner.workers if recipe.steps else 0
        with connect(recipe) as connection, Dashboard(recipe) as dashboard:
            watch.supervise(attempt)
