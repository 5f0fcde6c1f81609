"""The baselines that search with an untrained model: Tree of Thoughts (Yao et al.) and RAP (Hao et al.)."""

import math
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from flowbal.recipe.steps import RapOptions, TotOptions
from flowbal.rollout.steps.oracle import Asking, Query, together
from flowbal.rollout.steps.walker import Walker
from flowbal.tasks.steps import Walk
from flowbal.tasks.steps.base import SUCCESS
from flowbal.tasks.steps.prompts import APPROVAL


class Path(NamedTuple):
    walk: Walk
    scores: tuple[float, ...] = ()  # of each step


def rank(walker: Walker, walk: Walk) -> Asking[list[tuple[float, str]]]:
    """The legal actions, the best first, by their log-prob plus that of the model's approval."""
    options, prompt = walker.environment.options(walk), walker.prompts.action(walk)
    judged = [Query(walker.prompts.judgement(walk, action), APPROVAL) for action in options]
    scores = yield [*(Query(prompt, action) for action in options), *judged]
    totals = [own + approval for own, approval in zip(scores, scores[len(options) :], strict=False)]
    return sorted(zip(totals, options, strict=True), key=lambda pair: -pair[0])


def tree_of_thoughts(walker: Walker, options: TotOptions) -> Asking[Walk]:
    search = _breadth_first if options.search == "bfs" else _depth_first
    finished = yield from search(walker, options)
    return max(finished, key=lambda path: fmean(path.scores)).walk


def _breadth_first(walker: Walker, options: TotOptions) -> Asking[list[Path]]:
    waiting, finished = [Path(walker.start)], []
    while waiting:
        rankings = yield from together(rank(walker, path.walk) for path in waiting)
        moves = [(path, move) for path, ranking in zip(waiting, rankings, strict=True) for move in ranking]
        moves.sort(key=lambda pair: -sum(pair[0].scores, pair[1][0]))  # all are of one length
        paths = yield from together(_extend(walker, path, *move) for path, move in moves[: options.beam])
        finished += [path for path in paths if not walker.environment.options(path.walk)]
        waiting = [path for path in paths if walker.environment.options(path.walk)]
    return finished


def _depth_first(walker: Walker, options: TotOptions) -> Asking[list[Path]]:
    waiting, finished = [Path(walker.start)], list[Path]()
    while waiting and len(finished) < options.beam:
        path = waiting.pop()
        if walker.environment.options(path.walk):
            ranking = yield from rank(walker, path.walk)
            children = yield from together(_extend(walker, path, *move) for move in ranking[: options.children])
            waiting += reversed(children)
        else:
            finished.append(path)
    return finished


def _extend(walker: Walker, path: Path, score: float, action: str) -> Asking[Path]:
    walk = yield from walker.take(path.walk, action)
    return Path(walk, (*path.scores, score))


@dataclass
class Node:
    score: float
    action: str
    walk: Walk | None = None  # once it has been visited
    reward: float = 0
    children: list["Node"] = field(default_factory=list)
    returns: list[float] = field(default_factory=list)

    def appeal(self, parent: "Node") -> float:
        value = fmean(self.returns) if self.returns else self.score / 2
        return value + math.sqrt(math.log(len(parent.returns)) / max(1, len(self.returns)))


def rap(walker: Walker, options: RapOptions) -> Asking[Walk]:
    """Monte Carlo tree search. It selects among children that it has seen, and from there on follows the scores."""
    root, finished = Node(0, "", walker.start), []
    for _ in range(options.iterations):
        path, walk = [root], walker.start
        while walker.environment.options(walk):
            if (parent := path[-1]).children:
                node = max(parent.children, key=lambda child: child.appeal(parent))
            else:
                parent.children = [Node(*move) for move in (yield from rank(walker, walk))]
                node = parent.children[0]
            if node.walk is None:
                node.walk = yield from walker.take(walk, node.action)
                met = walker.environment.goal_share(node.walk)
                node.reward = (node.score + (SUCCESS if walker.environment.is_success(node.walk) else met)) / 2
            path.append(node)
            walk = node.walk
        for depth, node in enumerate(path):
            node.returns.append(sum(later.reward for later in path[depth:]))
        finished.append((root.returns[-1], walk))
    return max(finished, key=lambda pair: pair[0])[1]
