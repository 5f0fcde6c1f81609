"""`flowbal plan`: where a recipe's workers go, whether they fit, and how long a step may take. Starts nothing."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, combinations

from flowbal.errors import InputError
from flowbal.model.files import Shape, find_model
from flowbal.recipe.loader import RecipeLike, dump_recipe, load_recipe
from flowbal.recipe.schema import Recipe
from flowbal.records import Limits
from flowbal.run.estimate import BANDWIDTH_SHARE, FLOP_SHARE, MIXED_SHARE, PROMPT_TOKENS, Estimate
from flowbal.run.hardware import GPUS, Hardware, find_hardware
from flowbal.run.inputs import pin_files
from flowbal.run.layout import Layout
from flowbal.terminal import align

log = logging.getLogger(__name__)

# The shipped recipes' models, so that they can be planned offline.
SHAPES = {
    "Qwen/Qwen3-1.7B": Shape(28, 2048, 6144, 16, 8, 128, 151936, True, 40960),
    "Qwen/Qwen3-4B": Shape(36, 2560, 9728, 32, 8, 128, 151936, True, 40960),
    "Qwen/Qwen3-8B": Shape(36, 4096, 12288, 32, 8, 128, 151936, False, 40960),
    "meta-llama/Meta-Llama-3-8B": Shape(32, 4096, 14336, 32, 8, 128, 128256, False, 8192),
    "meta-llama/Llama-2-13b-chat-hf": Shape(40, 5120, 13824, 40, 40, 128, 32000, False, 4096),
    "HuggingFaceTB/SmolLM2-135M-Instruct": Shape(30, 576, 1536, 9, 3, 64, 49152, True, 8192),
}
DOUBT = 1.25  # a run is refused only if GPUs this much larger would not hold it either
MAX_CHANGES, MAX_REMEDIES = 4, 4


def plan(
    recipe: RecipeLike,
    *overrides: str,
    gpus: int | None = None,
    gpus_per_node: int = 8,
    gpu: str | None = None,
    gpu_memory: float | None = None,
) -> "Plan":
    """`gpu_memory` is in GB. Print the result, or ask it for its `refusal()`."""
    settings = load_recipe(recipe, overrides)
    try:
        pin_files(settings)
    except InputError as error:  # a plan may be made on another machine than the run
        log.warning("training here would stop at once: %s", error)
    hardware = find_hardware(settings, gpus, gpus_per_node, gpu, gpu_memory)
    shape = SHAPES.get(settings.model.name) or find_model(settings.model.name, weights=False).shape
    return Plan(Estimate(settings, shape, _widest_limits(settings, shape), hardware))


def check_fit(recipe: Recipe, shape: Shape, limits: Limits, layout: Layout, gpu_bytes: float | None) -> None:
    """Refuses what clearly cannot fit GPUs of this size. Close calls are left to the learners' trial passes."""
    if layout.device != "cuda" or not gpu_bytes:
        return
    gpus = int(sum(bundle["GPU"] for bundle in layout.bundles))
    hardware = Hardware(replace(GPUS["h100"], memory=gpu_bytes), gpus, gpus)
    larger = replace(hardware, chip=replace(hardware.chip, memory=DOUBT * gpu_bytes))
    lenient = load_recipe(recipe, ["learner.recompute_layers=null"])  # compiled layers keep less than the formula says
    if Estimate(lenient, shape, limits, larger).problems:
        raise InputError(Plan(Estimate(recipe, shape, limits, hardware)).refusal())


def _widest_limits(recipe: Recipe, shape: Shape) -> Limits:
    """The data is not read, so prompts are taken to be as long as the recipe and the model allow."""
    prompt, response = recipe.rollout.max_prompt_tokens, recipe.response_tokens
    evaluated = (recipe.eval.max_response_tokens or 0) if recipe.eval.every and recipe.eval.data else 0
    for key, tokens in (("rollout", response), ("eval", evaluated)):
        if tokens >= shape.positions:
            raise InputError(f"{key}.max_response_tokens: {recipe.model.name} has only {shape.positions:,} positions")
    room, sampled = shape.positions - response, min(prompt + max(response, evaluated), shape.positions)
    return Limits(min(prompt, room), min(recipe.hindsight.max_prompt_tokens, room), response, sampled)


@dataclass(frozen=True)
class Plan:
    estimate: Estimate

    def __str__(self) -> str:
        sections = {"Recipe": dump_recipe(self.estimate.recipe).splitlines(), "Placement": self._placement()}
        sections |= {"Batch": self._batch(), "Memory": self._memory()}
        # A step-wise method's time depends on how its environment branches.
        if not self.estimate.problems and not self.estimate.recipe.stepwise:
            sections["Step time (an estimate)"] = self._time()
        return "\n\n".join("\n  ".join([title, *lines]) for title, lines in sections.items())

    def refusal(self) -> str | None:
        """None if the recipe fits."""
        if not self.estimate.problems:
            return None
        remedies = [" ".join(remedy) for remedy in self.remedies()]
        advice = "Each of these lines fits:" if remedies else "It needs more or larger devices, or a smaller model."
        return "\n  ".join([f"the recipe does not fit: {'; '.join(self.estimate.problems)}. {advice}", *remedies])

    def remedies(self) -> list[list[str]]:
        """The smallest sets of overrides that fit. Those that leave the training as it is go first."""
        rollout, split = self.estimate.recipe.rollout, self.best_split()
        changes = [
            *([split[0]] if split else list(self._splits())[:1]),
            ["learner.recompute_layers=null", "learner.micro_batch_tokens=null"],
            ["learner.zero_stage=3"],
            ["learner.offload_optimizer=true"],
            ["rollout.gpu_memory_share=0.9"],
            [f"rollout.tensor_parallel={2 * rollout.tensor_parallel}", f"rollout.workers={rollout.workers // 2}"],
            ["rollout.tensor_parallel=1"],
            ["model.lora.rank=32"],
            ["rollout.kv_cache_dtype=fp8"],
            [f"rollout.max_response_tokens={rollout.max_response_tokens // 2}", "eval.max_response_tokens=null"],
        ]
        for count in range(1, MAX_CHANGES + 1):
            tries = ([key for change in chosen for key in change] for chosen in combinations(changes, count))
            if fitting := [overrides for overrides in tries if self._fitting(overrides)]:
                return fitting[:MAX_REMEDIES]
        return []

    def best_split(self) -> tuple[list[str], float] | None:
        """The overrides for the fastest use of all GPUs that fits, and its step time."""
        timed = [(split, found.step_seconds) for split in self._splits() if (found := self._fitting(split))]
        return min(timed, key=lambda pair: pair[1], default=None)

    def _splits(self) -> Iterator[list[str]]:
        gpus, width = self.estimate.hardware.gpus, self.estimate.recipe.rollout.tensor_parallel
        if gpus:
            yield [f"rollout.workers={gpus // width}", f"learner.workers={gpus}", "cluster.placement=shared"]
        for taken in range(width, gpus, width * (1 + gpus // 100)):
            yield [f"rollout.workers={taken // width}", f"learner.workers={gpus - taken}", "cluster.placement=separate"]

    def _fitting(self, overrides: Sequence[str]) -> Estimate | None:
        old = self.estimate
        with suppress(InputError):
            recipe = load_recipe(old.recipe, overrides)
            same = recipe.response_tokens == old.limits.response_tokens
            new = Estimate(recipe, old.shape, old.limits if same else _widest_limits(recipe, old.shape), old.hardware)
            return None if new.problems else new
        return None

    def _placement(self) -> Iterator[str]:
        layout, hardware = self.estimate.layout, self.estimate.hardware
        turns = "take turns on the same devices" if layout.shared else "have devices of their own"
        yield f"{len(layout.samplers)} samplers and {len(layout.learners)} learners {turns}"
        if layout.device == "cuda":
            yield f"{hardware.gpus} x {hardware.chip.name}, {hardware.gpus_per_node} to a node; Ray picks the nodes"
            firsts = list(accumulate((int(bundle["GPU"]) for bundle in layout.bundles), initial=0))
            workers: list[list[str]] = [[] for _ in range(firsts[-1])]
            for role, seats in (("sampler", layout.samplers), ("learner", layout.learners)):
                for number, seat in enumerate(seats):
                    for device in seat.devices:
                        workers[firsts[seat.bundle] + device].append(f"{role} {number}")
            yield from (f"GPU {gpu}: {', '.join(names)}" for gpu, names in enumerate(workers))

    def _batch(self) -> Iterator[str]:
        recipe, limits, budget = self.estimate.recipe, self.estimate.limits, self.estimate.budget
        prompts, each = recipe.rollout.prompts_per_step, recipe.rollout.responses_per_prompt
        responses, response, updates = prompts * each, limits.response_tokens, recipe.learner.updates_per_step
        yield f"a step: {prompts:,} prompts x {each} = {responses:,} responses, up to {responses * response:,} tokens"
        yield f"an update ({updates} a step): {prompts / updates:g} prompts, {responses / updates:,g} responses"
        yield f"the run: {recipe.steps:,} steps, {recipe.steps * prompts:,} prompts"
        hindsight = f", {limits.hindsight_tokens + response:,} with hindsight"
        yield (
            f"longest sequence: {limits.prompt_tokens + response:,} tokens trained, {limits.sampler_tokens:,} sampled"
            + (hindsight if self.estimate.footprint.traits.uses_hindsight else "")
        )
        yield (
            f"a training pass: about {budget.training_tokens:,} tokens, "
            f"{budget.recompute_layers} of {self.estimate.shape.layers} layers recomputed"
        )

    def _memory(self) -> Iterator[str]:
        estimate, footprint = self.estimate, self.estimate.footprint
        sides = [side | {"total": sum(side.values())} for side in (estimate.learner, estimate.sampler)]
        parts = [*estimate.learner, "KV cache", "total"]
        rows = [[part, *(f"{side[part] / 1e9:.1f}" if side.get(part) else "-" for side in sides)] for part in parts]
        title = f"GB of {estimate.hardware.chip.memory / 1e9:.0f} for each {'GPU' if estimate.on_gpus else 'worker'}"
        yield from align([[title, "learner", "sampler"], *rows]).splitlines()
        yield f"a sampler's KV cache holds {estimate.cache_tokens:,} tokens"
        if estimate.on_gpus:
            host = footprint.model + footprint.offload * 20 * footprint.trained / footprint.ranks
            yield f"a learner needs about {host / 1e9:.0f} GB of host memory"
        if ":" in estimate.recipe.method.name:
            yield "a custom method's frozen views and scoring passes are not counted"

    def _time(self) -> Iterator[str]:
        estimate, chip = self.estimate, self.estimate.hardware.chip
        yield (
            f"{estimate.step_seconds:,.0f} s a step (sampling {estimate.sampling_seconds:,.0f} s, learning "
            f"{estimate.learning_seconds:,.0f} s), {estimate.step_seconds * estimate.recipe.steps / 3600:,.2f} h in all"
        )
        if split := self.best_split():
            yield f"best split, {split[1]:,.0f} s a step: {' '.join(split[0])}"
        yield f"assumes {PROMPT_TOKENS}-token prompts, response lengths spread evenly, {MIXED_SHARE:.0%} mixed groups,"
        yield f"{FLOP_SHARE:.0%} of {chip.flop_rate / 1e12:g} TFLOP/s in passes,"
        yield f"and {BANDWIDTH_SHARE:.0%} of {chip.bandwidth / 1e9:,g} GB/s in decoding;"
        yield "leaves out communication, offloading, grading, evaluation and saving"
