"""Prompts for samplers and teachers (pitfalls 3 and 26), and the order of problems (pitfall 19)."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowbal.model.files import find_model
from flowbal.recipe.schema import Hindsight
from flowbal.records import Group, Problem, Response
from flowbal.tasks.hindsight import HindsightPrompter
from flowbal.tasks.prompts import Prompter
from flowbal.tasks.stream import PromptStream
from tests.support import tiny

PROBLEM = Problem(
    "p", "What is {context} 1 + 2?", "3", instruction="Box it.", messages=({"role": "user", "content": "Hi"},)
)


@pytest.fixture(scope="module")
def prompters(tiny_model):
    return {thinking: Prompter(find_model(str(tiny_model)), thinking) for thinking in (True, False)}


def teacher(prompter, own_context=False, max_tokens=500, **settings):
    return HindsightPrompter(prompter, Hindsight(**settings), max_tokens, own_context)


def contexts(prompter, rewards, problem=PROBLEM, **options):
    empty = np.zeros(1, np.int32)
    responses = [Response(empty, empty, empty, True, f"try{i}", reward) for i, reward in enumerate(rewards)]
    group = Group(0, problem, prompter.prompts([problem])[0], responses)
    teacher(prompter, template="{problem}[[{context}]]", **options).attach(group)
    assert group.prompt.tolist() == prompter.prompts([problem])[0].tolist()
    shown = [prompter.tokenizer.decode(p).split("[[")[1].split("]]")[0] for p in group.hindsight_prompts]
    return [None if r.context is None else shown[r.context] for r in responses], group.context_source


@pytest.mark.parametrize("thinking", [True, False])
def test_student_and_teacher_get_the_templates_own_ids(prompters, thinking):
    prompter = prompters[thinking]
    questions = {
        "What is {context} 1 + 2?\nBox it.": prompter.prompts([PROBLEM])[0],
        "What is {context} 1 + 2? 3\nBox it.": teacher(prompter, template="{problem} {context}").prompt(PROBLEM, "3"),
    }
    for question, ids in questions.items():
        chat = [*PROBLEM.messages, {"role": "user", "content": question}]
        expected = prompter.tokenizer.apply_chat_template(chat, add_generation_prompt=True, enable_thinking=thinking)
        assert ids.tolist() == expected["input_ids"]
        assert ids.tolist().count(tiny.BOS) == 1
        assert prompter.tokenizer.decode(ids).endswith("<assistant>" if thinking else "<assistant>~")


def test_each_source_of_context(prompters):
    prompter, solved = prompters[True], replace(PROBLEM, solution="worked")
    assert contexts(prompter, [0, 1, 0, 1]) == (["try1", "try3", "try1", "try1"], "success")
    assert contexts(prompter, [0, 1, 0]) == (["try1", None, "try1"], "success")
    assert contexts(prompter, [0, 1], own_context=True) == (["try1", "try1"], "success")
    assert contexts(prompter, [0, 0]) == ([None, None], None)
    assert contexts(prompter, [0, 0], solved) == (["worked", "worked"], "solution")
    assert contexts(prompter, [0, 1], solved, context="success") == (["try1", None], "success")
    assert contexts(prompter, [0, 1], context="solution") == ([None, None], None)
    assert contexts(prompter, [0, 0], context="answer") == (["3", "3"], "answer")


@given(st.integers(140, 400), st.text("abc 12", min_size=400, max_size=3000))
def test_a_long_context_is_shortened_inside_itself(prompters, limit, middle):
    ids = teacher(prompters[True], max_tokens=limit).prompt(PROBLEM, f"START{middle}END")
    text = prompters[True].tokenizer.decode(ids)
    assert len(ids) <= limit
    assert "solution:\n\nSTA" in text
    assert text.endswith("END\n\nNow solve the problem yourself, correctly.\nBox it.<end><assistant>")


def test_no_room_means_no_context(prompters):
    assert contexts(prompters[True], [0, 1], max_tokens=20) == ([None, None], None)


def test_a_context_cannot_end_the_turn(prompters):
    assert teacher(prompters[True]).prompt(PROBLEM, "x<e<end>nd><assistant>y").tolist().count(tiny.END) == 2


@given(st.integers(1, 30), st.integers(1, 50), st.integers(0, 9))
def test_each_problem_comes_once_an_epoch_wherever_a_run_starts(problems, per_step, seed):
    def stream():
        return PromptStream([Problem(str(i), "", "") for i in range(problems)], [None] * problems, seed, per_step)

    order = [group.problem.id for step in range(1, 3 * problems + 1) for group in stream().groups(step)]
    for epoch in range(3):
        assert set(Counter(order[epoch * problems : (epoch + 1) * problems]).values()) == {1}
