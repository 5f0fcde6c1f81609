"""Times the grading of one step, 256 problems by 8 responses, beside a plain math-verify loop.

    python benchmarks/grading.py MATH500.jsonl

A response is a problem's worked solution, told several times over. Half of them end in the gold answer;
the others end in a wrong one: the gold with one number changed, or another problem's answer.
"""

import argparse
import asyncio
import random
import re
import time

import math_verify

from flowbal.recipe.schema import Grading
from flowbal.records import Problem
from flowbal.tasks.data import load_problems
from flowbal.tasks.grading.pool import GraderPool

PROMPTS, RESPONSES, CHARACTERS = 256, 8, 4000
Step = list[tuple[Problem, list[str]]]


def make_step(source: str) -> tuple[Step, list[bool]]:
    rng = random.Random(0)
    problems = rng.sample([problem for problem in load_problems(source).problems if problem.solution], PROMPTS)
    step, truths = [], []
    for problem in problems:
        working = problem.solution.replace("\\boxed", "") + "\n\n"
        working *= 1 + CHARACTERS // len(working)
        texts = []
        for sample in range(RESPONSES):
            altered = re.sub(r"\d+", lambda n: str(int(n[0]) + rng.randint(1, 9)), problem.answer, count=1)
            answer = problem.answer if rng.random() < 0.5 else rng.choice([altered, rng.choice(problems).answer])
            texts.append(f"Attempt {sample}. {working}Therefore the result is\n\\[\\boxed{{{answer}}}\\]")
            truths.append(answer == problem.answer)
        step.append((problem, texts))
    return step, truths


def plain_loop(step: Step) -> tuple[list[bool], float]:
    math_verify.verify(math_verify.parse("$x+1$"), math_verify.parse("$1+x$"))  # its lazy imports are not timed
    start, verdicts = time.perf_counter(), []
    for problem, texts in step:
        gold = math_verify.parse(f"${problem.answer}$")
        verdicts += [math_verify.verify(gold, math_verify.parse(text)) for text in texts]
    return verdicts, time.perf_counter() - start


async def pooled(step: Step, workers: int) -> tuple[list[bool], float]:
    with GraderPool("math", Grading(workers=workers)) as pool:
        await pool.ready()
        start = time.perf_counter()
        groups = await asyncio.gather(*(pool.grade(texts, problem) for problem, texts in step))
        return [reward == 1 for group in groups for reward in group], time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a data set with worked solutions")
    parser.add_argument("--workers", type=int, default=1)
    args = parser.parse_args()
    step, truths = make_step(args.source)
    theirs, their_seconds = plain_loop(step)
    ours, our_seconds = asyncio.run(pooled(step, args.workers))

    cases = [(problem.answer, text.rpartition("\n")[2]) for problem, texts in step for text in texts]
    differences = [(case, our) for case, our, their in zip(cases, ours, theirs, strict=True) if our != their]
    print(f"the same verdict on {len(cases) - len(differences)} of {len(cases)} responses")
    for (gold, ending), our in dict.fromkeys(differences):
        print(f"  gold {gold}, response {ending}: flowbal says {our}")
    if len(differences) > 0.02 * len(cases):
        raise SystemExit("the verdicts differ too often for the times to be comparable")
    for name, verdicts, seconds in [("math-verify", theirs, their_seconds), ("flowbal", ours, our_seconds)]:
        as_built = sum(verdict == truth for verdict, truth in zip(verdicts, truths, strict=True))
        print(f"{name:12} {seconds:6.2f} s, {as_built} verdicts as constructed")
    print(f"{their_seconds / our_seconds:.1f}x with {args.workers} worker(s)")


if __name__ == "__main__":
    main()
