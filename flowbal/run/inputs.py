"""Reads and checks everything that a run needs before any worker starts."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from flowbal.errors import InputError
from flowbal.evaluation.runner import EvalSet
from flowbal.model.files import ModelFiles, check_model_name, find_model
from flowbal.recipe.data import Source
from flowbal.recipe.schema import Eval, Recipe
from flowbal.records import Limits, Sampling
from flowbal.storage import user_path
from flowbal.tasks.data import ProblemSet, check_source, load_problems, without_overlap
from flowbal.tasks.grading.rewards import check_reward
from flowbal.tasks.prompts import Prompter
from flowbal.tasks.stream import PromptStream

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    files: ModelFiles
    prompter: Prompter
    stream: PromptStream
    evals: list[EvalSet]
    limits: Limits


def pin_files(recipe: Recipe) -> Recipe:
    """Checks that the recipe's files exist, and makes their paths absolute, since workers start elsewhere."""

    def absolute(name: str) -> str:
        return str(user_path(name).resolve())

    recipe = recipe.model_copy(deep=True)
    recipe.output_dir = absolute(recipe.output_dir)
    check_model_name(recipe.model.name)
    if user_path(recipe.model.name).is_dir():
        recipe.model.name = absolute(recipe.model.name)
    sources = {"data.train": [recipe.data.train], "eval.data": recipe.eval.data}
    for key, source in ((key, source) for key, listed in sources.items() for source in listed):
        check_source(source, key)
        if user_path(source.source).is_file():
            source.source = absolute(source.source)
    check_reward(recipe.reward)
    for section, key in ((recipe, "reward"), (recipe.method, "name")):
        file, _, name = getattr(section, key).rpartition(":")
        if file.endswith(".py"):
            if not user_path(file).is_file():
                raise InputError(f"method.name: there is no file {file}")
            setattr(section, key, f"{absolute(file)}:{name}")
    return recipe


def read_inputs(recipe: Recipe) -> Inputs:
    rollout = recipe.rollout
    held_out = read_eval_sets(recipe.eval.data, recipe.reward)  # even with evaluation off, they are not trained on
    training = without_overlap(load_problems(recipe.data.train, need_answer=":" not in recipe.reward), held_out)
    log.info("train %s", training.summary())
    files = find_model(recipe.model.name)
    prompter = Prompter(files, recipe.model.thinking)

    prompts = prompter.prompts(training.problems)
    fitting = [i for i, prompt in enumerate(prompts) if len(prompt) <= rollout.max_prompt_tokens]
    if not fitting:
        raise InputError(f"rollout.max_prompt_tokens: no training prompt fits in {rollout.max_prompt_tokens} tokens")
    if len(fitting) < len(prompts):
        log.info("dropped %d prompts of more than %d tokens", len(prompts) - len(fitting), rollout.max_prompt_tokens)
    problems, prompts = [training.problems[i] for i in fitting], [prompts[i] for i in fitting]
    longest = max(map(len, prompts))
    _check_fits(files, longest, rollout.max_response_tokens, "rollout.max_response_tokens")

    evals = [
        make_eval_set(
            found, prompter, files, recipe.eval, recipe.eval.responses_per_prompt, rollout.max_response_tokens
        )
        for found in held_out
        if recipe.eval.every
    ]
    limits = Limits(
        prompt_tokens=longest,
        hindsight_tokens=min(recipe.hindsight.max_prompt_tokens, files.shape.positions - rollout.max_response_tokens),
        response_tokens=rollout.max_response_tokens,
        sampler_tokens=max([longest + rollout.max_response_tokens, *map(longest_sequence, evals)]),
    )
    return Inputs(
        files, prompter, PromptStream(problems, prompts, recipe.seed, rollout.prompts_per_step), evals, limits
    )


def read_eval_sets(sources: Sequence[Source], reward: str) -> list[ProblemSet]:
    sets = [load_problems(source, "eval", need_answer=":" not in reward) for source in sources]
    names = [found.name for found in sets]
    for found in sets:
        if names.count(found.name) > 1:
            raise InputError(f"eval.data: two sets are called {found.name}; give each its own name")
        log.info("eval %s", found.summary())
    return sets


def make_eval_set(
    found: ProblemSet, prompter: Prompter, files: ModelFiles, settings: Eval, attempts: int, default_tokens: int
) -> EvalSet:
    prompts, tokens = prompter.prompts(found.problems), settings.max_response_tokens or default_tokens
    _check_fits(files, max(map(len, prompts)), tokens, "eval.max_response_tokens")
    sampling = Sampling(tokens, settings.temperature, settings.top_p, settings.top_k)
    return EvalSet(found.name, found.problems, prompts, attempts, sampling)


def longest_sequence(evaluation: EvalSet) -> int:
    return max(map(len, evaluation.prompts)) + evaluation.sampling.max_tokens


def _check_fits(files: ModelFiles, prompt_tokens: int, response_tokens: int, key: str) -> None:
    if prompt_tokens + response_tokens > files.shape.positions:
        raise InputError(
            f"{key}: {response_tokens:,} tokens after the longest prompt ({prompt_tokens:,}) "
            f"pass the {files.shape.positions:,} positions of {files.name}"
        )
