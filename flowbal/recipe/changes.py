"""Which differences between two recipes change what a run learns."""

from fnmatch import fnmatch

from flowbal.recipe.loader import flatten
from flowbal.recipe.schema import Recipe

# These change a run's speed, place or records. Its gradients stay the same, within rounding.
RESOURCES = (
    "output_dir",
    "deterministic",
    "profile_step",
    "grading.workers",
    "rollout.engine",
    "rollout.workers",
    "rollout.tensor_parallel",
    "rollout.max_sequences",
    "rollout.gpu_memory_share",
    "learner.workers",
    "learner.zero_stage",
    "learner.micro_batch_tokens",
    "learner.recompute_layers",
    "learner.compile",
    "learner.offload_optimizer",
    "checkpoint.*",
    "cluster.*",
    "wandb*",
    "versions*",
)
# A checkpoint holds fingerprints of the model and the problems, so their files may move.
HARMLESS_ON_RESUME = (*RESOURCES, "steps", "eval.every", "grading.*", "model.name", "data.train.source")


def is_resource(key: str) -> bool:
    return any(fnmatch(key, pattern) for pattern in RESOURCES)


def harmful_changes(earlier: Recipe, later: Recipe) -> list[str]:
    was, now = flatten(earlier.model_dump()), flatten(later.model_dump())
    return [
        f"{key} was {was.get(key)!r}, now {now.get(key)!r}"
        for key in dict.fromkeys([*was, *now])
        if was.get(key) != now.get(key) and not any(fnmatch(key, pattern) for pattern in HARMLESS_ON_RESUME)
    ]
