"""PrOntoQA (Saparov and He): settle a query by applying rules, one at a time, to a claim."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from itertools import pairwise
from random import Random
from typing import TYPE_CHECKING, Any, NamedTuple

from flowbal.tasks.steps.base import LEAST_REWARD, SUCCESS, Environment, Walk

if TYPE_CHECKING:
    from flowbal.recipe.steps import Task

MAX_RULES = 200
RULE = re.compile(r"(?:(?:each|every) (?P<one>.+?) is|(?P<many>.+?) are) (?P<negated>not )?(?P<what>.+)\.", re.I)
CLAIM = re.compile(r"(?:true or false: )?(?P<who>.+?) is (?P<what>.+)\.", re.I)
PLURAL = re.compile(r"(?<![us])s$|^(sheep|fish|deer)$")  # and not "carnivorous"
# For generated problems. Each split has categories of its own, except that train and test share theirs.
ENDINGS = {"train": "ling", "test": "ling", "ood": "oid", "example": "kin"}
STEMS = "bram clov dren fisk glim harv jolt mur nesk plod quen rask sorb trev vark zeph".split()  # noqa: SIM905
TRAITS = "bright calm damp heavy hollow loud rare sharp slow striped warm".split()  # noqa: SIM905


class State(NamedTuple):
    claim: str  # such as "a cat" or "not bony"
    unused: tuple[str, ...]


class PrOntoQA(Environment):
    rules = "Settle the query. In each step, copy out the one listed rule that applies to the last claim."
    max_steps, labels, splits = 10, ("True", "False"), ("test", "ood", "train")

    def __init__(self, question: str, query: str) -> None:
        *sentences, first = re.split(r"(?<=\.) ", " ".join(question.split()))
        claim, asked = CLAIM.fullmatch(first), CLAIM.fullmatch(" ".join(query.split()))
        if not claim or not asked or claim["who"] != asked["who"]:
            raise ValueError("the question must end with a claim, and the query must be about the same subject")
        if not 0 < len(sentences) <= MAX_RULES:
            raise ValueError(f"it must have from 1 to {MAX_RULES} rules")
        self.who, self.query, self.effects = claim["who"], asked["what"], _read_rules(sentences, claim["what"])
        self.negation = self.query.removeprefix("not ") if self.query.startswith("not ") else f"not {self.query}"
        self.start = State(claim["what"], tuple(self.effects))
        self.statement = f"Rules: {' '.join(self.effects)}\nQuery: True or false: {self.who} is {self.query}."

    @classmethod
    def generate(cls, random: Random, subset: str | None, split: str) -> dict[str, Any]:
        if subset:
            raise ValueError("it has no subsets")
        hops, (trait, *others) = random.randint(3, 5), random.sample(TRAITS, 5)
        decoy, *chain = (stem + ENDINGS[split] for stem in random.sample(STEMS, 8))
        holds, asked = random.choice([("", "not "), ("not ", "")]), random.randrange(2)
        facts = [(kind, f"a {wider}", f"{wider}s") for kind, wider in pairwise(chain[: hops + 2])]
        traits = [(chain[hops - 1], holds[0] + trait), (decoy, holds[1] + trait)]
        traits += zip(random.sample(chain, 3), others, strict=False)
        rules = [
            random.choice([f"Each {kind} is {one}.", f"Every {kind} is {one}.", f"{kind.title()}s are {many}."])
            for kind, one, many in [*facts, *((kind, what, what) for kind, what in traits)]
        ]
        who = random.choice(["Ada", "Ben", "Kim", "Lou", "Pia"])
        question = " ".join([*random.sample(rules, len(rules)), f"{who} is a {chain[0]}."])
        return {"question": question, "query": f"True or false: {who} is {holds[asked]}{trait}."}

    def actions(self, state: State) -> Sequence[str]:
        return state.unused

    def after(self, state: State, action: str) -> State | None:
        category, claim = self.effects[action]
        return _applied(state, action, claim) if state.claim.casefold() == category else None

    def solved(self, state: State) -> bool:
        return self.label(state) is not None

    def label(self, state: State) -> str | None:
        return {self.query: "True", self.negation: "False"}.get(state.claim)

    def describe(self, state: State) -> str:
        return f"{self.who} is {state.claim}."

    def parse(self, state: State, line: str) -> str | None:
        sentences = (f" {sentence.strip()}.".casefold() for sentence in line.split("."))
        return next((rule for own in sentences for rule in self.effects if own.endswith(f" {rule.casefold()}")), None)

    def imagine(self, state: State, action: str, text: str) -> State | None:
        claim = CLAIM.match(text.strip().partition(".")[0] + ".")
        return _applied(state, action, claim["what"]) if claim else None

    def log_reward(self, walk: Walk, solved: bool, reference: Sequence[float], task: Task) -> float:
        """No bonus for the label, which taught shortcuts."""
        steps = zip(walk.states, walk.actions, strict=False)
        applicable = sum(action in state.unused and self.after(state, action) is not None for state, action in steps)
        return math.log(max(LEAST_REWARD, SUCCESS * applicable / len(walk.actions)))


def _applied(state: State, rule: str, claim: str) -> State:
    return State(claim, tuple(other for other in state.unused if other != rule))


def _read_rules(sentences: list[str], first_claim: str) -> dict[str, tuple[str, str]]:
    """For each rule, the claim that it applies to (in lower case) and the claim that it gives."""
    rules = {}
    for sentence in sentences:
        if not (match := RULE.fullmatch(sentence)):
            raise ValueError(f"{sentence!r:.80} is not a rule such as 'Every cat is furry.' or 'Cats are felines.'")
        rules[sentence] = match
    singulars = {match["one"] for match in rules.values() if match["one"]}
    for what in (first_claim, *(match["what"] for match in rules.values())):
        singulars |= set(re.findall(r"^an? (.+)", what))
    known = {noun.casefold(): noun for noun in singulars}
    plurals = {match["many"].casefold() for match in rules.values() if match["many"]}

    def one_of(plural: str) -> str:
        forms = [re.sub(r"ies$", "y", plural), re.sub(r"(?<=us|ss|ch|sh|.x)es$", "", plural), plural.removesuffix("s")]
        guess = next((form for form in forms if form != plural), plural)
        return _with_article(next((known[f.casefold()] for f in (*forms, plural) if f.casefold() in known), guess))

    def claim(match: re.Match[str]) -> str:
        what = match["what"]
        is_plural = match["many"] and (what.casefold() in plurals or PLURAL.search(what))
        return (match["negated"] or "") + (one_of(what) if is_plural else what)

    return {
        rule: ((_with_article(match["one"]) if match["one"] else one_of(match["many"])).casefold(), claim(match))
        for rule, match in rules.items()
    }


def _with_article(noun: str) -> str:
    return f"{'an' if noun[0] in 'aeiouAEIOU' else 'a'} {noun}"
