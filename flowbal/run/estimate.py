"""A recipe's memory and step time on given hardware, by arithmetic alone."""

from flowbal.errors import InputError
from flowbal.learner.memory import SLEEPING_SAMPLER_BYTES, USABLE_SHARE, Budget, Footprint, choose_budget
from flowbal.model.files import CPU_CACHE_BYTES, Shape
from flowbal.recipe.schema import Recipe
from flowbal.records import Limits
from flowbal.run.hardware import Hardware
from flowbal.run.layout import lay_out, resolve_auto

CONTEXT_BYTES = 1.5e9  # CUDA's and NCCL's own, in a learner
VLLM_WORKING_BYTES = 3e9  # activations, logits and CUDA graphs
# What the step time assumes.
PROMPT_TOKENS, MIXED_SHARE = 150, 0.4
FLOP_SHARE, BANDWIDTH_SHARE = 0.5, 0.7


class Estimate:
    """`learner` and `sampler` are bytes on one device, by part. `problems` is empty if the recipe fits."""

    def __init__(self, recipe: Recipe, shape: Shape, limits: Limits, hardware: Hardware) -> None:
        self.layout = lay_out(recipe, hardware.gpus, recipe.cluster.address is None, recipe.learner.workers)
        self.recipe = resolve_auto(recipe, self.layout.device)
        self.shape, self.limits, self.hardware = shape, limits, hardware
        self.footprint = Footprint(self.recipe, shape, self.layout.device)
        self.on_gpus = self.layout.device == "cuda"
        self.problems: list[str] = []
        self._place()
        self._fit_learner()
        self._fit_sampler()
        self._time()

    def _place(self) -> None:
        gpus, per_node, width = self.hardware.gpus, self.hardware.gpus_per_node, self.recipe.rollout.tensor_parallel
        wanted = sum(bundle.get("GPU", 0) for bundle in self.layout.bundles)
        engines = gpus // per_node * (per_node // width) + gpus % per_node // width
        if wanted > gpus:
            self.problems.append(f"it asks for {wanted:g} GPUs and there are {gpus}")
        elif self.on_gpus and engines < len(self.layout.samplers):
            self.problems.append(f"nodes of {per_node} GPUs hold only {engines} samplers of {width} GPUs")
        if self.shape.heads % width:
            self.problems.append(f"rollout.tensor_parallel does not divide the model's {self.shape.heads} heads")

    def _fit_learner(self) -> None:
        """Chooses the budget as a learner's own probe will, with the formula in place of its trial passes."""
        footprint, limits, layers, settings = self.footprint, self.limits, self.shape.layers, self.recipe.learner
        resting, longest = sum(footprint.resting.values()), limits.prompt_tokens + limits.response_tokens
        free = (self.hardware.chip.memory - self.on_gpus * CONTEXT_BYTES - resting) * USABLE_SHARE
        free -= (self.on_gpus and self.layout.shared) * SLEEPING_SAMPLER_BYTES + footprint.sync
        hindsight = footprint.traits.uses_hindsight * (limits.hindsight_tokens + limits.response_tokens)
        # A teacher that scores the likeliest tokens does so while the training pass's activations are live.
        teacher = footprint.scoring(hindsight) if footprint.traits.top_k else 0

        def peak(tokens: int, recompute_layers: int) -> float:
            return footprint.training(tokens, recompute_layers) + teacher

        try:
            self.budget = choose_budget(settings, layers, longest, self.layout.device, free, peak)
        except InputError:
            self.budget = Budget(settings.micro_batch_tokens or longest, longest, layers)
        training = peak(max(self.budget.training_tokens, longest), self.budget.recompute_layers)
        scoring = footprint.scoring(max(self.budget.scoring_tokens, longest, hindsight))
        working = max(training, scoring, footprint.between_passes())
        self.learner = footprint.resting | {"activations": working, "sync buckets": footprint.sync}
        if working > free:
            self.problems.append(
                f"a learner needs {sum(self.learner.values()) / 1e9:.1f} GB for tensors "
                f"and can use {max(0, resting + footprint.sync + free) / 1e9:.1f} GB"
            )

    def _fit_sampler(self) -> None:
        rollout, footprint, shared = self.recipe.rollout, self.footprint, self.layout.shared
        weights, width = footprint.model / rollout.tensor_parallel, min(rollout.tensor_parallel, self.shape.kv_heads)
        size = 1 if rollout.kv_cache_dtype == "fp8" else footprint.size
        self.token_bytes = size * self.shape.kv_values_per_token / width
        sequence = self.limits.sampler_tokens * self.token_bytes
        if self.on_gpus and rollout.engine == "vllm":
            free = self.hardware.chip.memory - shared * (
                sum(footprint.resting.values()) + footprint.sync + CONTEXT_BYTES
            )
            cache = max(0, free * rollout.gpu_memory_share - weights - VLLM_WORKING_BYTES)
        else:
            responses = min(rollout.max_sequences, rollout.prompts_per_step * rollout.responses_per_prompt)
            cache = max(sequence, min(CPU_CACHE_BYTES, responses * sequence))
        self.sampler = {"weights": weights, "sync buckets": 0 if shared else footprint.sync, "KV cache": cache}
        self.cache_tokens = int(cache / self.token_bytes)
        if cache < sequence:
            self.problems.append(
                f"a sampler's KV cache holds {self.cache_tokens:,} tokens, "
                f"and the longest sequence has {self.limits.sampler_tokens:,}"
            )

    def _time(self) -> None:
        recipe, rollout, shape, chip = self.recipe, self.recipe.rollout, self.shape, self.hardware.chip
        responses, longest = rollout.prompts_per_step * rollout.responses_per_prompt, rollout.max_response_tokens
        prompt, flop_rate = min(PROMPT_TOKENS, self.limits.prompt_tokens), chip.flop_rate * FLOP_SHARE
        # With lengths spread evenly up to the limit, the mean token has a third of the limit before it.
        tokens, context = responses * longest / 2, prompt + longest // 3
        flop = tokens * shape.forward_flop(1, context)
        forward = flop + rollout.prompts_per_step * shape.forward_flop(prompt, scored=False)

        # Each decoding step reads the weights, and the cache of every response in flight.
        ahead = rollout.max_staleness > 0 and not recipe.deterministic
        at_once = max(1, min(rollout.max_sequences, self.cache_tokens / context))
        full_steps = tokens / rollout.workers / at_once
        if ahead:
            steps = max(full_steps, longest / (1 + rollout.max_staleness))
        else:  # the batch drains before the update
            steps = max(full_steps + longest / 2, longest)
        read = steps * self.sampler["weights"] + tokens / rollout.workers * context * self.token_bytes
        computing = forward / (rollout.workers * rollout.tensor_parallel * flop_rate)
        self.sampling_seconds = max(read / (chip.bandwidth * BANDWIDTH_SHARE), computing)

        traits, option = self.footprint.traits, recipe.method.model_dump().get
        skips = (option("skip_equal_rewards") and not option("kl_coef")) or option("without_context") == "mask"
        share = MIXED_SHARE if skips else 1
        training = share * ((2 if self.footprint.lora else 3) + self.budget.recompute_layers / shape.layers)
        old = recipe.learner.recompute_old or option("rho", 1) < 1
        scoring = share * (traits.uses_reference + old) + traits.uses_hindsight * (1 if traits.top_k else MIXED_SHARE)
        seconds_a_pass = forward / (recipe.learner.workers * flop_rate)
        self.learning_seconds = (training + scoring) * seconds_a_pass

        if self.layout.shared or recipe.deterministic:
            waiting = self.learning_seconds
        else:  # on-policy, only scoring and the first update's passes overlap with sampling
            waiting = 0 if ahead else training * (1 - 1 / recipe.learner.updates_per_step) * seconds_a_pass
        self.step_seconds = max(self.sampling_seconds, self.learning_seconds - waiting) + waiting
