"""`flowbal check`: takes a recipe's real workers through all that a run will ask of them, in a scratch folder."""

import asyncio
import hashlib
import logging
import math
import shutil
import tempfile
import time
from collections.abc import Awaitable
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from flowbal.errors import InputError, RunError, blaming
from flowbal.recipe.loader import RecipeLike, load_recipe
from flowbal.recipe.schema import Recipe
from flowbal.records import Group, Request, Response, Sampling, Trajectory
from flowbal.run.cluster import Connection, connect
from flowbal.run.fleet import Fleet
from flowbal.run.inputs import Inputs, pin_files, read_inputs
from flowbal.run.watch import Stopped, Watch

log = logging.getLogger(__name__)

RESPONSE_TOKENS, MAX_UPDATES = 64, 8
TOLERANCE = {"float32": 0.01, "bfloat16": 0.1}  # mean distance of log-probs; an FP8 cache doubles it


def check(recipe: RecipeLike, *overrides: str) -> dict[str, str]:
    """Returns each stage's figure. A stage that fails raises `RunError`, and leaves the workers' logs."""
    settings = pin_files(load_recipe(recipe, overrides))
    if not settings.steps:
        raise InputError(f"method.name: {settings.method.name} trains nothing, so there is nothing to check")
    settings.rollout.prompts_per_step = max(settings.rollout.workers, settings.learner.workers)
    settings.learner.lr = max(settings.learner.lr, 1e-4 if settings.model.lora else 1e-5)
    settings.learner.warmup_steps, settings.learner.updates_per_step, settings.profile_step = 0, 1, None
    inputs, output = read_inputs(settings), Path(settings.output_dir)
    with blaming("output_dir: cannot make a folder beside it", OSError):
        output.parent.mkdir(parents=True, exist_ok=True)
        settings.output_dir = tempfile.mkdtemp(prefix=f"{output.name}-check-", dir=output.parent)
    with connect(settings) as connection:
        test = SelfTest(settings, inputs, connection)
        try:
            test.watch.supervise(test.run)
        finally:
            shutil.rmtree(test.checkpoint, ignore_errors=True)
    shutil.rmtree(settings.output_dir, ignore_errors=True)
    return test.figures


class SelfTest:
    def __init__(self, recipe: Recipe, inputs: Inputs, connection: Connection) -> None:
        self.recipe, self.inputs, self.connection, self.watch = recipe, inputs, connection, Watch(max_restarts=0)
        self.logs, self.checkpoint = Path(recipe.output_dir) / "logs", Path(recipe.output_dir) / "checkpoint"
        self.figures: dict[str, str] = {}
        self.workers, self.step = AsyncExitStack(), 0

    async def run(self) -> None:
        async with self.workers:
            await self._stage("start-up", self._start())
            await self._stage("update", self._update())
            await self._stage("weight sync", self._sync())
            await self._stage("log-probs", self._compare())
            await self._stage("longest sequence", self._longest())
            await self._stage("save and resume", self._resume())

    async def _stage(self, name: str, work: Awaitable[str]) -> None:
        start = time.perf_counter()
        try:
            self.figures[name] = await work
        except Stopped:
            raise Stopped("the check was stopped") from None
        except Exception as error:
            raise RunError(f"the check failed at {name}: {error}\nThe workers' logs are in {self.logs}") from error
        log.info("ok  %s: %s (%.0f s)", name, self.figures[name], time.perf_counter() - start)

    async def _start(self, checkpoint: Path | None = None) -> str:
        recipe, inputs = self.recipe, self.inputs
        self.fleet = Fleet(recipe, inputs.files, inputs.limits, self.connection, self.watch, recipe.learner.workers)
        self.tolerance = TOLERANCE[self.fleet.recipe.model.dtype] * (2 if recipe.rollout.kv_cache_dtype == "fp8" else 1)
        await self.workers.enter_async_context(self.fleet.started(self.logs, self.step, checkpoint))
        return self.fleet.describe()

    async def _update(self) -> str:
        """Goes on until the log-probs have moved so far that a sampler with the old weights would show."""
        groups, before = await self._sample(), await self.fleet.on_learners("send", "checksum")
        for _ in range(MAX_UPDATES):
            moved = (await self._learn(groups))["mismatch/logprob_abs"]
            if moved > 2 * self.tolerance:
                break
        self.checksum = await self.fleet.on_learners("send", "checksum")
        _expect(self.checksum != before, f"{self.step} updates left the weights as they were")
        return f"{self.step} updates changed the weights, and log-probs by {moved:.2g}"

    async def _sync(self) -> str:
        samplers = [] if self.recipe.model.lora else list(self.fleet.pool.samplers.values())
        await asyncio.gather(*(sampler.receive("sync_audit") for sampler in samplers))
        await self.fleet.publish(self.step)
        await asyncio.gather(*(sampler.receive("sync_verify", self.checksum) for sampler in samplers))
        return f"every sampler device received checksum {self.checksum:08x}" if samplers else "the adapter was sent"

    async def _compare(self) -> str:
        self.groups = await self._sample()
        distance = (await self._learn(self.groups))["mismatch/logprob_abs"]
        figure = f"samplers and learners differ by {distance:.2g} on average; the limit is {self.tolerance:g}"
        _expect(distance <= self.tolerance, figure)
        return figure

    async def _longest(self) -> str:
        limits = self.inputs.limits

        def stretch(response: Response) -> Response:
            length = limits.response_tokens
            tokens, logprobs = np.resize(response.tokens, length), np.resize(response.logprobs, length)
            return replace(response, tokens=tokens, logprobs=logprobs, versions=np.full(length, self.step, np.int32))

        def lengthen(group: Group) -> Group:
            prompt, hindsight = (np.resize(group.prompt, n) for n in (limits.prompt_tokens, limits.hindsight_tokens))
            return replace(
                group, prompt=prompt, hindsight_prompts=[hindsight], responses=[*map(stretch, group.responses)]
            )

        await self._learn([*map(lengthen, self.groups)])
        await self.fleet.publish(self.step)
        request = Request(np.resize(self.groups[0].prompt, limits.sampler_tokens - 1), Sampling(1), seed=0)
        await self._generate([[request]] * self.recipe.rollout.workers)
        return f"trained on {limits.prompt_tokens + limits.response_tokens:,} tokens, sampled {limits.sampler_tokens:,}"

    async def _resume(self) -> str:
        saved, first = await self._save(), await self._learn(self.groups)
        await self.workers.aclose()
        self.step -= 1
        await self._start(self.checkpoint)
        again, second = await self._save(), await self._learn(self.groups)
        _expect(saved == again, "the tensors saved after resuming differ from those that were loaded")
        for key in ("loss", "grad_norm"):
            same = math.isclose(first[key], second[key], rel_tol=self.tolerance / 10, abs_tol=self.tolerance / 1000)
            _expect(same, f"the next step's {key} is {second[key]:.6g} after resuming, and {first[key]:.6g} without")
        return f"the same tensors; next loss {second['loss']:.6g}, and {first['loss']:.6g} without resuming"

    async def _sample(self) -> list[Group]:
        """Real responses with made-up rewards and hindsight, so that every method has a gradient."""
        groups, limits = self.inputs.stream.groups(1), self.inputs.limits
        sampling = Sampling(min(RESPONSE_TOKENS, limits.response_tokens), self.recipe.rollout.temperature)
        requests = [[Request(group.prompt, sampling, 4 * group.index + i) for i in range(4)] for group in groups]
        for group, responses in zip(groups, await self._generate(requests), strict=True):
            group.responses = [replace(r, reward=float(i % 2), context=0) for i, r in enumerate(responses)]
            group.trajectories = [Trajectory([str(i)], bool(i % 2), i % 2, [(i, [])]) for i in range(len(responses))]
            group.hindsight_prompts = [np.tile(group.prompt, 2)[-limits.hindsight_tokens :]]
        return groups

    async def _generate(self, requests: list[list[Request]]) -> list[list[Response]]:
        return await self.fleet.wait_for(self.fleet.pool.sample(requests))

    async def _learn(self, groups: list[Group]) -> dict[str, float]:
        self.step += 1
        if self.fleet.layout.shared:
            await self.fleet.sleep_samplers()
        await self.fleet.feed(self.step, groups)
        metrics = await self.fleet.learn()
        _expect(not metrics["learner/skipped_updates"], "the gradient is not finite")
        return metrics

    async def _save(self) -> dict[str, str]:
        """Returns each file's digest."""
        shutil.rmtree(self.checkpoint, ignore_errors=True)
        self.checkpoint.mkdir()
        await self.fleet.on_learners("save", self.checkpoint)
        return dict(await asyncio.gather(*(asyncio.to_thread(_digest, path) for path in self.checkpoint.iterdir())))


def _digest(path: Path) -> tuple[str, str]:
    with path.open("rb") as file:
        return path.name, hashlib.file_digest(file, "sha256").hexdigest()


def _expect(condition: bool, complaint: str) -> None:
    if not condition:
        raise RunError(complaint)
