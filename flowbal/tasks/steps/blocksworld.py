"""BlocksWorld, as in PlanBench (Valmeekam et al.): reach the goal in the fewest moves."""

import math
import re
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import pairwise
from random import Random
from typing import Any

from flowbal.tasks.steps.base import Environment

TABLE, HAND = "table", "hand"
COLOURS = "red blue orange yellow white magenta black cyan green violet silver gold".split()  # noqa: SIM905
NAMES = dict(zip("abcdefghijkl", COLOURS, strict=True))  # PDDL files have the letters
MAX_BLOCKS, MAX_SEARCHED_STATES = 64, 50_000
# Keeps the model's opinion of a step below 10, so that no failure of six steps outranks a success.
MAX_REFERENCE_LOGPROB = -0.1
# A step begins its line, after any numbering. A sentence that only mentions a move is none.
MOVE = re.compile(r"[\W\d]*(?:(?:step|first|then|next|now|finally)[\W\d]+)*(pick|put|unstack|stack)(?:up|down)?\b(.*)")

State = tuple[tuple[str, str], ...]  # each block with what it rests on: a block, the table or the hand


class BlocksWorld(Environment):
    rules = (
        "Move blocks one at a time to reach the goal. With an empty hand, you can 'pick up X' from the table or "
        "'unstack X from Y', if nothing is on X. Holding X, you can 'put down X' or 'stack X on Y', if nothing is on Y."
    )
    reference_weight = 1.5

    def __init__(self, supports: dict[str, str], goal: dict[str, str], plan: Sequence[str] | None = None) -> None:
        """Without a plan, it searches for a shortest one. A trajectory may be no longer than the plan."""
        _check(supports, "the initial state")
        _check(dict.fromkeys(supports, TABLE) | goal, "the goal")
        if unknown := sorted(goal.keys() - supports.keys()):
            raise ValueError(f"the goal names {unknown[0]}, which is nowhere at the start")
        self.start, self.goal = tuple(supports.items()), goal
        self.statement = f"Goal: {', '.join(f'{block} on {under}' for block, under in goal.items())}."
        lines = self._search() if plan is None else plan
        self.max_steps, self.subset = len(lines), f"{min(8, len(lines) + len(lines) % 2)}-step"
        walk = self.replay(lines)
        if not self.is_success(walk):
            where = f"step {len(walk.actions)} is illegal" if walk.state is None else "it ends before the goal"
            raise ValueError(f"its plan is not valid: {where}")
        self.plan, self.max_steps = walk.actions, len(walk.actions)

    @classmethod
    def generate(cls, random: Random, subset: str | None, split: str) -> dict[str, Any]:
        if not (match := re.fullmatch(r"(2|4|6|8|10|12)-step", subset or "4-step")):
            raise ValueError("its subsets are 2-step, 4-step and so on, up to 12-step")

        def towers(blocks: list[str]) -> dict[str, str]:
            order = [TABLE, *random.sample(blocks, len(blocks))]
            return {block: TABLE if random.random() < 0.35 else under for under, block in pairwise(order)}

        while True:  # test problems have the first colours, so examples take the last
            blocks = COLOURS[-4:] if split == "example" else COLOURS[: random.choice([4, 4, 5])]
            supports, goal = towers(blocks), towers(blocks)
            spec = {
                "supports": {block: supports[block] for block in blocks},
                "goal": {block: goal[block] for block in blocks if goal[block] != TABLE},
            }
            if cls(spec["supports"], spec["goal"]).max_steps == int(match[1]):
                return spec

    def actions(self, state: State) -> list[str]:
        covered = {under for _, under in state}
        clear = [(block, under) for block, under in state if block not in covered and under != HAND]
        if held := next((block for block, under in state if under == HAND), None):
            return [f"put down {held}", *(f"stack {held} on {block}" for block, _ in clear)]
        return [f"pick up {block}" if under == TABLE else f"unstack {block} from {under}" for block, under in clear]

    def after(self, state: State, action: str) -> State:
        verb, *words = action.split()
        moved = words[0] if verb.endswith("stack") else words[1]
        place = {"stack": words[-1], "put": TABLE}.get(verb, HAND)
        return tuple((block, place if block == moved else under) for block, under in state)

    def solved(self, state: State) -> bool:
        return self.progress(state) == 1

    def progress(self, state: State) -> float:
        return len(self.goal.items() & set(state)) / len(self.goal) if self.goal else 1

    def describe(self, state: State) -> str:
        return ", ".join(f"{block} {'in' if under == HAND else 'on'} {under}" for block, under in state) + "."

    def parse(self, state: State, line: str) -> str | None:
        if not (match := MOVE.match(line.casefold())):
            return None
        words, blocks = re.findall(r"\w[\w-]*", match[2]), dict(state)
        if set(words) <= {"up", "down", "on", "from", *NAMES, *blocks}:
            words = [NAMES.get(word, word) for word in words]  # elsewhere, "a" is an article
        if not (named := [word for word in words if word in blocks]):
            return None
        first, second, *_ = [*named, "?"]
        onto = f"put down {first}" if second == "?" else f"stack {first} on {second}"
        forms = {"pick": f"pick up {first}", "unstack": f"unstack {first} from {second}"}
        return forms.get(match[1], onto if match[1] == "put" else f"stack {first} on {second}")

    def imagine(self, state: State, action: str, text: str) -> State | None:
        told = dict(re.findall(r"([\w-]+) [io]n ([\w-]+)", text))
        try:
            _check(supports := {block: told[block] for block, _ in state}, "the state")
        except (KeyError, ValueError):
            return None
        return tuple(supports.items())

    def log_bonus(self, reference: Sequence[float]) -> float:
        return math.log(sum(-1 / min(logprob, MAX_REFERENCE_LOGPROB) for logprob in reference))

    def solution(self) -> Sequence[str]:
        return self.plan

    def _search(self) -> list[str]:
        plans, waiting = {self.start: list[str]()}, deque([self.start])
        while not self.solved(state := waiting.popleft()):
            if len(plans) > MAX_SEARCHED_STATES:
                raise ValueError(f"no plan was found among {MAX_SEARCHED_STATES:,} states; list the file with its plan")
            for action in self._useful(state):
                if (after := self.after(state, action)) not in plans:
                    plans[after] = [*plans[state], action]
                    waiting.append(after)
        return plans[state]

    def _useful(self, state: State) -> Iterator[str]:
        """Some shortest plan moves a block to its last place whenever it can, and otherwise one to the table."""
        under_of, wanted_on = dict(state), {under: block for block, under in self.goal.items() if under != TABLE}

        def stays(block: str) -> bool:
            if block in (TABLE, HAND):
                return block == TABLE
            under = under_of[block]
            return self.goal.get(block, under) == under and wanted_on.get(under, block) == block and stays(under)

        def has_place(block: str) -> bool:
            place = self.goal.get(block, TABLE)
            return place == TABLE or (stays(place) and place not in under_of.values())

        movable = [block for block in under_of if block not in under_of.values() and not stays(block)]
        if held := next((block for block in movable if under_of[block] == HAND), None):
            place = self.goal.get(held, TABLE) if has_place(held) else TABLE
            yield f"put down {held}" if place == TABLE else f"stack {held} on {place}"
            return
        for block in list(filter(has_place, movable))[:1] or [own for own in movable if under_of[own] != TABLE]:
            yield f"pick up {block}" if under_of[block] == TABLE else f"unstack {block} from {under_of[block]}"


def _check(supports: dict[str, str], what: str) -> None:
    if len(supports) > MAX_BLOCKS or {TABLE, HAND} & supports.keys():
        raise ValueError(f"it has more than {MAX_BLOCKS} blocks, or one called {TABLE} or {HAND}")
    places = [under for under in supports.values() if under != TABLE]
    for block, under in supports.items():
        if under != TABLE and (places.count(under) > 1 or supports.get(under) == HAND):
            raise ValueError(f"in {what}, {block} is on {under}, which has no room for it")
        for _ in supports:
            under = supports.get(under, under)
        if under not in (TABLE, HAND):
            raise ValueError(f"in {what}, the tower under {block} does not stand on the table")
