"""Reads and checks everything that a run needs before any worker starts."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from flowbal.errors import InputError
from flowbal.evaluation.runner import EvalSet
from flowbal.evaluation.walks import Walking
from flowbal.model.files import ModelFiles, check_model_name, find_model
from flowbal.recipe.data import Source
from flowbal.recipe.schema import Recipe
from flowbal.recipe.steps import Task
from flowbal.records import Limits, Sampling, Tokens
from flowbal.rollout.steps.walker import Walker
from flowbal.storage import user_path
from flowbal.tasks.data import ProblemSet, check_source, is_named, load_problems, without_overlap
from flowbal.tasks.grading.rewards import BUILT_IN, check_reward
from flowbal.tasks.prompts import Prompter
from flowbal.tasks.steps import Environment
from flowbal.tasks.steps.prontoqa import PrOntoQA
from flowbal.tasks.stream import PromptStream

log = logging.getLogger(__name__)

LATER_STEPS_TOKENS = 512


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
        file, colon, name = source.source.partition(".py:")
        if user_path(file).exists() and not is_named(source.source):
            source.source = absolute(source.source)
        elif colon:
            source.source = f"{absolute(file + '.py')}:{name}"
    check_reward(recipe.reward)
    for section, key in ((recipe, "reward"), (recipe.method, "name")):
        file, _, name = getattr(section, key).rpartition(":")
        if file.endswith(".py"):
            if not user_path(file).is_file():
                raise InputError(f"method.name: there is no file {file}")
            setattr(section, key, f"{absolute(file)}:{name}")
    return recipe


def read_inputs(recipe: Recipe) -> Inputs:
    rollout, tokens = recipe.rollout, recipe.response_tokens
    if not recipe.steps and not (recipe.eval.every and recipe.eval.data):
        raise InputError(f"eval: method {recipe.method.name} trains nothing, so it needs eval.data and eval.every")
    held_out = read_eval_sets(recipe.eval.data, recipe.reward)  # even with evaluation off, they are not trained on
    training = load_problems(recipe.data.train, "train", need_answer=recipe.reward in BUILT_IN)
    if recipe.steps:
        training = without_overlap(training, held_out)
        log.info("train %s", training.summary())
    files = find_model(recipe.model.name)
    prompter = Prompter(files, recipe.model.thinking)

    prompts = first_prompts(training, recipe, prompter)
    if recipe.stepwise and recipe.steps:
        _check_has_reference(recipe, Walker(training.problems[0], recipe).task)
    fitting = [i for i, prompt in enumerate(prompts) if len(prompt) <= rollout.max_prompt_tokens or not recipe.steps]
    if not fitting:
        raise InputError(f"rollout.max_prompt_tokens: no training prompt fits in {rollout.max_prompt_tokens} tokens")
    if len(fitting) < len(prompts):
        log.info("dropped %d prompts of more than %d tokens", len(prompts) - len(fitting), rollout.max_prompt_tokens)
    problems, prompts = [training.problems[i] for i in fitting], [prompts[i] for i in fitting]
    longest = _longest_prompt(prompts, recipe, files)
    _check_fits(files, longest, tokens, "rollout.max_response_tokens")

    attempts = recipe.eval.responses_per_prompt
    evals = [make_eval_set(own, prompter, files, recipe, attempts, tokens) for own in held_out if recipe.eval.every]
    limits = Limits(
        prompt_tokens=longest,
        hindsight_tokens=min(recipe.hindsight.max_prompt_tokens, files.shape.positions - tokens),
        response_tokens=tokens,
        sampler_tokens=max([longest + tokens, *(own.longest for own in evals)]),
    )
    return Inputs(
        files, prompter, PromptStream(problems, prompts, recipe.seed, rollout.prompts_per_step), evals, limits
    )


def first_prompts(found: ProblemSet, recipe: Recipe, prompter: Prompter) -> list[Tokens]:
    """Each problem's prompt; for a step-wise method, that of its first step."""
    if not recipe.stepwise:
        return prompter.prompts(found.problems)
    if not found.problems[0].environment:
        raise InputError(f"method.name: {recipe.method.name} needs a step-wise task, which {found.name} is not")
    walkers = [Walker(problem, recipe) for problem in found.problems]
    task, kind = walkers[0].task, type(walkers[0].environment)
    if task.transitions == "predicted" and kind.imagine is Environment.imagine:
        raise InputError(f"task.transitions: the states of {kind.__name__} cannot be predicted")
    reward_options = task.reference_weight or task.progress_reward or task.failure_reward
    if reward_options and kind is PrOntoQA:
        raise InputError("task: PrOntoQA's reward has no reference_weight, progress_reward or failure_reward")
    return [prompter.plain(walker.prompts.action(walker.start)) for walker in walkers]


def _check_has_reference(recipe: Recipe, task: Task) -> None:
    asks_reference = task.transitions == "predicted" or (task.reference_weight and recipe.method.name == "for")
    if asks_reference and not recipe.model.lora:
        raise InputError(
            "model.lora: required, since samplers get the untrained model by switching the adapter off; "
            "or else set task.reference_weight=0 and task.transitions=exact"
        )


def read_eval_sets(sources: Sequence[Source], reward: str) -> list[ProblemSet]:
    sets = [load_problems(source, "eval", need_answer=reward in BUILT_IN) for source in sources]
    names = [found.name for found in sets]
    for found in sets:
        if names.count(found.name) > 1:
            raise InputError(f"eval.data: two sets are called {found.name}; give each its own name")
        log.info("held out %s", found.summary())
    return sets


def make_eval_set(
    found: ProblemSet, prompter: Prompter, files: ModelFiles, recipe: Recipe, attempts: int, default_tokens: int
) -> EvalSet:
    prompts, settings = first_prompts(found, recipe, prompter), recipe.eval
    longest = _longest_prompt(prompts, recipe, files)
    tokens = recipe.response_tokens if recipe.stepwise else settings.max_response_tokens or default_tokens
    _check_fits(files, longest, tokens, "eval.max_response_tokens")
    sampling = Sampling(tokens, settings.temperature, settings.top_p, settings.top_k)
    walking = Walking(recipe, prompter, longest + tokens) if recipe.stepwise else None
    return EvalSet(found.name, found.problems, prompts, attempts, sampling, longest + tokens, walking)


def _longest_prompt(prompts: list[Tokens], recipe: Recipe, files: ModelFiles) -> int:
    longest = max(map(len, prompts))
    if not recipe.stepwise:
        return longest
    # Later steps' prompts are not known yet, so they get room to grow.
    room = max(recipe.rollout.max_prompt_tokens, longest + LATER_STEPS_TOKENS)
    return max(longest + 1, min(room, files.shape.positions - recipe.response_tokens))


def _check_fits(files: ModelFiles, prompt_tokens: int, response_tokens: int, key: str) -> None:
    if prompt_tokens + response_tokens > files.shape.positions:
        raise InputError(
            f"{key}: {response_tokens:,} tokens after the longest prompt ({prompt_tokens:,}) "
            f"pass the {files.shape.positions:,} positions of {files.name}"
        )
