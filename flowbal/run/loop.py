"""The loop: take finished groups, learn, publish weights, record. Every method, placement and staleness runs it."""

import logging
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta

from flowbal.errors import Fault, RunError, SamplerFault
from flowbal.evaluation.results import read_results, summarize
from flowbal.evaluation.runner import start_evaluation
from flowbal.recipe.schema import Recipe
from flowbal.records import Group
from flowbal.rollout.groups import Rollouts
from flowbal.run.dashboard import Dashboard
from flowbal.run.fleet import Fleet
from flowbal.run.folder import RunFolder
from flowbal.run.inputs import Inputs
from flowbal.run.metrics import Stopwatch, eval_metrics, rollout_metrics
from flowbal.run.watch import Stopped

log = logging.getLogger(__name__)

PACE_STEPS = 10  # the time left is estimated from this many


@dataclass
class Loop:
    recipe: Recipe
    inputs: Inputs
    fleet: Fleet
    rollouts: Rollouts
    folder: RunFolder
    dashboard: Dashboard
    fingerprints: dict[str, str]
    trained: int  # steps that the learners' weights have had
    saved: int
    recent_seconds: list[float] = field(default_factory=list)

    async def run(self) -> None:
        try:
            await self.evaluate()
            for step in range(self.trained + 1, self.recipe.steps + 1):
                await self.step(step)
                if self.is_due(self.recipe.checkpoint.every):
                    await self.save()
                await self.evaluate()
        except Stopped:
            await self.save()
            raise Stopped(f"stopped after step {self.trained}, which is saved; the same command resumes") from None
        except (RunError, SamplerFault):
            if self.fleet.learners_sound:
                with suppress(Fault, RunError, OSError):  # the first error is the one to report
                    await self.save()
            raise

    async def step(self, step: int) -> None:
        fleet, groups = self.fleet, []
        timed = Stopwatch(fleet.pool.busy_seconds)
        self.rollouts.admit(step)
        async for wave in self.waves(step):
            with timed("learn"):
                await fleet.feed(step, wave)
            groups += wave
        with timed("learn"):
            learned = await fleet.learn()
        self.trained = step
        self.rollouts.learned(step)
        try:
            with timed("sync"):
                await fleet.publish(step)
        finally:  # the step has been learned, whatever becomes of the samplers
            self.record(sorted(groups, key=lambda group: group.index), learned, timed)

    async def waves(self, step: int) -> AsyncIterator[list[Group]]:
        """The step's groups: as they finish, if the learners have devices of their own and the order is free."""
        fleet, admitted = self.fleet, self.rollouts.admitted
        streaming = not (fleet.layout.shared or self.recipe.deterministic)
        # For a run to repeat, no response may be in flight when the weights change.
        steps = admitted if self.recipe.deterministic else [step]
        async for wave in fleet.finished(future for ahead in steps for future in admitted[ahead]):
            if streaming:
                yield wave
        if not streaming:
            if fleet.layout.shared:
                await fleet.sleep_samplers()
            yield [future.result() for future in admitted[step]]

    def record(self, groups: list[Group], learned: dict[str, float], timed: Stopwatch) -> None:
        step, steps, graders = self.trained, self.recipe.steps, self.rollouts.graders
        self.fleet.watch.progress(step)
        metrics = rollout_metrics(step, groups) | learned
        metrics |= {"faults/workers": self.fleet.watch.total_faults, "faults/grading_timeouts": graders.timeouts}
        metrics |= timed.metrics(metrics["response/tokens"])
        samples = self.folder.write_samples(step, groups)
        self.folder.append_metrics({"step": step} | metrics)
        self.dashboard.log(step, metrics, samples)
        self.recent_seconds = [*self.recent_seconds, metrics["time/step"]][-PACE_STEPS:]
        left = timedelta(seconds=round((steps - step) * sum(self.recent_seconds) / len(self.recent_seconds)))
        log.info(
            f"step {step}/{steps}  reward {metrics['reward/mean']:.3f}  loss {metrics['loss']:.4g}  "
            f"{metrics['time/tokens_per_second']:,.0f} tokens/s  {left} left"
            + ("  (skipped an update: its gradient was not finite)" if learned["learner/skipped_updates"] else "")
        )

    async def save(self) -> None:
        if self.saved == self.trained:
            return
        # Stale groups come from weights that no checkpoint has, so a run that must repeat takes them along.
        ahead = self.recipe.rollout.max_staleness if self.recipe.deterministic else 0
        kept = self.rollouts.waiting(self.trained + ahead), self.rollouts.memory()
        with self.folder.checkpoints.saving(self.trained, self.fleet.recipe, self.fingerprints, *kept) as draft:
            await self.fleet.on_learners("save", draft)
        self.saved = self.trained

    async def evaluate(self) -> None:
        step, evals, folder = self.trained, self.inputs.evals, self.folder.eval_folder(self.trained)
        if not evals or not self.is_due(self.recipe.eval.every) or self.folder.is_evaluated(step):
            return
        seeds, pool, graders = [self.recipe.seed], self.fleet.pool, self.rollouts.graders
        started = [future for own in evals for future in start_evaluation(own, seeds, folder, pool, graders)]
        await self.fleet.wait_for(started)
        metrics = eval_metrics({own.name: summarize(read_results(own.path(folder))) for own in evals})
        self.folder.amend_metrics(step, metrics)
        self.dashboard.log(step, metrics)
        log.info(f"step {step}/{self.recipe.steps}  eval/accuracy {metrics['eval/accuracy']:.3f}")

    def is_due(self, every: int) -> bool:
        return self.trained == self.recipe.steps or (every > 0 and self.trained % every == 0)
