"""Every key of a recipe, with its type, bounds and default."""

import math
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from flowbal.recipe.base import Section
from flowbal.recipe.data import Source
from flowbal.recipe.methods import AnyMethodOptions, FlowBalanceOptions
from flowbal.recipe.steps import StepwiseOptions, Task, UntrainedOptions

IMPORTANCE_CAP = 2.0
LORA_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
LoraTarget = Literal["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


class Lora(Section):
    rank: int = Field(32, ge=1, le=512)
    """The adapter's rank."""
    alpha: float = Field(32.0, gt=0)
    """The adapter's output is scaled by `alpha / rank`."""
    targets: list[LoraTarget] = Field(default=list(LORA_TARGETS), min_length=1)  # type: ignore[arg-type]
    """The projections that get an adapter."""


class Model(Section):
    name: str = Field(min_length=1)
    """A hub id or a folder: a Qwen3, Qwen2.5 or Llama-family model."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """Of the passes; master weights and summed gradients are always float32. `auto`: bfloat16 if the chip has it."""
    lora: Lora | None = None
    """Train an adapter instead of the full weights."""
    thinking: bool = True
    """The chat template's thinking mode, the same for sampling, hindsight and evaluation."""


class Data(Section):
    train: Source


class Grading(Section):
    workers: int | None = Field(None, ge=1, le=256)
    """Grader processes. By default half the driver's cores, at most 16."""
    timeout_seconds: float = Field(5.0, gt=0)
    """A response that takes longer to grade gets reward 0, and is counted."""


class Hindsight(Section):
    context: Literal["auto", "solution", "success", "answer"] = "auto"
    """What the teacher is shown. `auto`: the row's solution, or else a successful sibling response."""
    template: str = (
        "{problem}\n\nHere is a correct solution:\n\n{context}\n\nNow solve the problem yourself, correctly."
    )
    """The teacher's question, with `{problem}` and `{context}`. The data's instruction follows it."""
    max_prompt_tokens: int = Field(10240, ge=1)
    """A longer teacher prompt loses the middle of its context."""

    @field_validator("template")
    @classmethod
    def _has_both_slots(cls, template: str) -> str:
        if "{problem}" not in template or template.count("{context}") != 1:
            raise ValueError("needs {problem}, and {context} exactly once")
        return template


class Rollout(Section):
    engine: Literal["auto", "vllm", "embedded"] = "auto"
    """`auto` is vLLM on GPUs and the embedded sampler on CPUs."""
    workers: int = Field(1, ge=1, le=4096)
    """Sampler replicas."""
    tensor_parallel: int = Field(1, ge=1, le=16)
    """GPUs for each vLLM replica."""
    prompts_per_step: int = Field(256, ge=1, le=65536)
    """Groups in a step."""
    responses_per_prompt: int = Field(8, ge=1, le=1024)
    """Responses in a group."""
    max_prompt_tokens: int = Field(2048, ge=1)
    """Training problems with a longer prompt are dropped, and counted."""
    max_response_tokens: int = Field(8192, ge=1)
    """A response is cut off here."""
    temperature: float = Field(1.0, ge=0.01, le=2)
    """Samplers and learners both divide their logits by it."""
    top_p: float = 1.0
    """Only 1 is accepted for training."""
    max_staleness: int = Field(0, ge=0, le=64)
    """How many steps behind the learner a token's weights may be; 0 is exactly on-policy."""
    max_sequences: int = Field(256, ge=1)
    """Responses that one replica works on at once."""
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    """`fp8` doubles vLLM's cache. The learner then recomputes old log-probs and corrects for the difference."""
    gpu_memory_share: float = Field(0.85, gt=0, le=1)
    """The share of the GPU memory free at its start that a vLLM replica takes."""

    @field_validator("top_p")
    @classmethod
    def _unbiased(cls, top_p: float) -> float:
        if top_p != 1:
            raise ValueError("must be 1: cutting the tail biases the gradient (eval.top_p may be lower)")
        return top_p


class Learner(Section):
    workers: int = Field(1, ge=1, le=4096)
    """DeepSpeed ranks, one GPU each."""
    zero_stage: int = Field(2, ge=1, le=3)
    """1 shards the optimiser, 2 also the gradients, 3 also the weights and their frozen copies."""
    lr: float = Field(1e-6, ge=0)
    """AdamW's learning rate."""
    warmup_steps: int = Field(0, ge=0)
    """The rate is `lr * min(1, (step - 1) / warmup_steps)`."""
    final_lr: float | None = Field(None, ge=0)
    """The rate falls to this by the last step, along a cosine. By default it stays."""
    beta1: float = Field(0.9, ge=0, lt=1)
    """AdamW's first decay."""
    beta2: float = Field(0.999, ge=0, lt=1)
    """AdamW's second decay."""
    weight_decay: float = Field(0.01, ge=0)
    """AdamW's weight decay."""
    max_grad_norm: float = Field(1.0, gt=0)
    """The gradient is scaled down to this norm."""
    updates_per_step: int = Field(1, ge=1)
    """Optimiser steps in a step; each takes an equal share of the prompts, by index."""
    recompute_old: bool = False
    """Score old log-probs with the learner, instead of taking the sampler's."""
    micro_batch_tokens: int | None = Field(None, ge=1)
    """Tokens in one training pass; a longer sequence goes alone. By default chosen from the memory at hand."""
    recompute_layers: int | None = Field(None, ge=0)
    """Layers whose activations are recomputed in the backward pass. By default as few as memory allows."""
    compile: bool | None = None
    """Compile the blocks and the head. By default on for GPUs."""
    offload_optimizer: bool = False
    """Keep master weights and optimiser state in host memory."""

    def rate(self, step: int, steps: int) -> float:
        fall = 0 if self.final_lr is None else self.lr - self.final_lr
        decayed = self.lr - fall * (1 - math.cos(math.pi * (step - 1) / max(1, steps - 1))) / 2
        return decayed * (min(1, (step - 1) / self.warmup_steps) if self.warmup_steps else 1)


class Eval(Section):
    every: int = Field(10, ge=0)
    """Steps between evaluations; 0 turns them off."""
    data: list[Source] = Field(default_factory=list)
    """The sets to evaluate on. `eval/accuracy` is the mean over them."""
    responses_per_prompt: int = Field(1, ge=1, le=1024)
    """Samples for each problem."""
    temperature: float = Field(0.6, ge=0, le=2)
    """0 is greedy."""
    top_p: float = Field(0.95, gt=0, le=1)
    """Sample from the likeliest tokens that hold this much probability."""
    top_k: int = Field(0, ge=0)
    """Sample from this many tokens at most; 0 is no limit."""
    max_response_tokens: int | None = Field(None, ge=1)
    """By default the same as in training."""


class Checkpoint(Section):
    every: int = Field(10, ge=0)
    """Steps between checkpoints. A run also saves at its end and when told to stop; with 0, only then."""
    keep: int = Field(2, ge=1)
    """How many of the newest checkpoints stay."""


class Cluster(Section):
    address: str | None = None
    """A running Ray cluster (`auto`, or `host:port`). By default `RAY_ADDRESS`, or else a private one on loopback."""
    device: Literal["auto", "cuda", "cpu"] = "auto"
    """`auto` uses GPUs if the cluster has any when the run starts."""
    placement: Literal["auto", "shared", "separate"] = "auto"
    """Whether samplers and learners take turns on the same devices. `auto` separates them if there are enough GPUs."""
    schedule_timeout_seconds: float = Field(120.0, gt=0)
    """How long to wait for the cluster to offer the resources."""
    hang_timeout_seconds: float = Field(3600.0, gt=0)
    """Waiting longer for a group, a pass or a save counts as a hang, and the workers are restarted."""
    max_restarts: int = Field(3, ge=0)
    """Faults in a row, with no new step finished between them, before the run gives up."""
    sync_bucket_megabytes: float = Field(256.0, gt=0)
    """Weights travel in buckets this large: at most an eighth of the model, at least its largest tensor."""


class Wandb(Section):
    project: str = Field(min_length=1)
    """The W&B project. The key comes from `WANDB_API_KEY`."""
    entity: str | None = None
    """The user or team."""
    group: str | None = None
    """Runs of one group are shown together."""
    name: str | None = None
    """By default the run folder's name."""
    mode: Literal["online", "offline"] | None = None
    """By default `WANDB_MODE`, or else online."""


class Recipe(Section):
    seed: int = Field(0, ge=0, lt=2**32)
    """Fixes the order of prompts, the samples and any new weights."""
    steps: int = Field(ge=0)
    """Rounds of sampling and learning. A baseline that trains nothing sets it to 0, and only evaluates."""
    output_dir: str = Field(min_length=1)
    """The run folder. The same command resumes the run in it."""
    deterministic: bool = False
    """Fix the order of work and the batch sizes. On a CPU with the embedded sampler, runs then agree bit for bit."""
    profile_step: int | None = Field(None, ge=1)
    """Write each learner's profiler trace of this step to `traces/`."""
    model: Model
    data: Data
    reward: str = "math"
    """`math`, `last_number`, or `file.py:function` or `package.module:function`, called with (response, problem)."""
    grading: Grading = Field(default_factory=Grading)
    method: AnyMethodOptions = Field(default_factory=FlowBalanceOptions)
    task: Task = Field(default_factory=Task)
    hindsight: Hindsight = Field(default_factory=Hindsight)
    rollout: Rollout = Field(default_factory=Rollout)
    learner: Learner = Field(default_factory=Learner)
    eval: Eval = Field(default_factory=Eval)
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    cluster: Cluster = Field(default_factory=Cluster)
    wandb: Wandb | None = None
    """Without it, nothing leaves the machine."""
    versions: dict[str, str] = Field(default_factory=dict)
    """Filled in by a run: its folder's format and the packages that made it."""

    @property
    def stepwise(self) -> bool:
        return isinstance(self.method, StepwiseOptions)

    @property
    def response_tokens(self) -> int:
        """The most in one response; a step-wise method's responses are single steps."""
        return self.task.max_step_tokens if self.stepwise else self.rollout.max_response_tokens

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        rollout = self.rollout
        if isinstance(self.method, UntrainedOptions):
            self.steps = 0
        elif not self.steps:
            raise ValueError(f"steps: should be at least 1 for method {self.method.name}")
        if self.learner.updates_per_step > rollout.prompts_per_step:
            raise ValueError(
                f"learner.updates_per_step ({self.learner.updates_per_step}) is more than "
                f"rollout.prompts_per_step ({rollout.prompts_per_step}), so an update would have no prompt"
            )
        if rollout.engine == "embedded" and (rollout.tensor_parallel > 1 or rollout.kv_cache_dtype == "fp8"):
            raise ValueError("rollout.tensor_parallel and rollout.kv_cache_dtype need rollout.engine=vllm")
        if self.stepwise:
            if rollout.temperature != 1:
                raise ValueError("rollout.temperature: a step-wise method learns at 1; see method.temperature")
            if self.reward != "math":
                raise ValueError("reward: a step-wise method takes its rewards from the environment, and from `task`")
            return self
        if rollout.kv_cache_dtype == "fp8":
            self.learner.recompute_old = True
        if rollout.kv_cache_dtype == "fp8" or (self.learner.recompute_old and rollout.max_staleness):
            # Recomputed old log-probs no longer say what sampled the tokens, so the weight has to.
            self.method.importance_cap = self.method.importance_cap or IMPORTANCE_CAP
        return self
