import subprocess
import sys
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowbal.records import Problem
from flowbal.tasks.grading.equivalence import math_reward, same_answer
from flowbal.tasks.grading.extract import final_answer, last_boxed
from flowbal.tasks.grading.numerals import last_number_reward

# A gold answer, another way to write it, and a near miss.
KINDS = [
    ("025", "25", "250"),
    ("18", r"\$18.00", "1800"),
    ("0.5", r"50\%", "50"),
    ("50", r"50\%", "0.5"),
    (r"25\%", r"\frac14", "2500"),
    (r"6.67\%", "1/15", "1/16"),
    ("9007199254740993", "2^{53}+1", "9007199254740992"),
    ("9007199254740993", "9,007,199,254,740,993", "9007199254740992.0"),
    (r"2^{2024}\pi", r"\pi \cdot 4^{1012}", r"2^{2024}\pi + 1"),
    ("1e-7", r"1 \times 10^{-7}", "2e-7"),
    ("e^{-1000}", r"\frac{1}{e^{1000}}", "e^{-1001}"),
    (r"10,\!080", "10080", "80, 10"),
    ("1,000", "1000", "0, 1"),
    ("2,100", "100, 2", "210"),
    ("6", "2(3)", "1(5)"),
    ("-3", "\N{MINUS SIGN}3", "3"),
    (r"1\frac{4}{5}", "1 4/5", "14/5"),
    (r"-1\frac12", "-1.5", "-0.5"),
    ("\frac{1}{3}", r"0.\overline{3}", "0.33"),
    (r"\frac{600}{7}", "85.71", "85.7"),
    ("21.93", r"21\dfrac{13}{14}", "21.931"),
    (r"\sqrt{2}", r"\sqrt2 \approx 1.4", "1.4"),
    (r"\sqrt{3+2\sqrt{2}}", "1 + sqrt(2)", r"1 + \sqrt{3}"),
    ("0", r"\sqrt{3+2\sqrt{2}} - 1 - \sqrt{2}", "10^{-200}"),
    (r"2^{25} \cdot 26!", r"26! \times 2^{25}", r"2^{26} \cdot 25!"),
    (r"\frac{\log 2}{\log 3}", r"\log_3 2", r"\log_2 3"),
    ("1+2i", r"(1+i)^2 + 1", "1-2i"),
    ("a(x-y)", "ax - ay", "ax - y"),
    ("E_1 + E_2", "E_{2} + E_{1}", "2E_1"),
    (r"8 \text{ in}^3", "8 cubic inches", r"8 \text{ in}^2"),
    ("xy - 1", "-1 + yx", "-1"),
    ("4 abc", "4cba", "4"),
    (r"\pi(x + 1)", r"\pi x + \pi", r"\pi x"),
    ("6000", "6 000", "60 100"),
    ("-2", r"\sqrt[3]{-8}", r"\sqrt{-4}"),
    ("a + d n", "nd + a", "a + n"),
    ("2RC", "2CR", "2rc"),
    ("|x|", r"\sqrt{x^2}", "x"),
    (r"\lfloor n/2 \rfloor", r"\lceil \frac{n-1}{2} \rceil", r"\frac{n}{2}"),
    (r"\frac{d!}{k (d-k)!}", r"\binom{d}{k} (k-1)!", r"\binom{d}{k}"),
    (r"\sin 2x", r"2 \sin x \cos x", r"2 \sin x"),
    (r"\gamma^2 - 1", r"(\gamma - 1)(\gamma + 1)", r"\gamma^2"),
    ("$69$,$84$", r"84 \text{ and } 69", "69"),
    ("-2,-2", r"-2,\ -2", "-2"),
    ("5", "x = 5", r"5 \text{ or } 6"),
    ("7", "3 + 4 = 7", "x < 7"),
    ("1, 3", "Minimum: 1, Maximum: 3", "1, 3, 5"),
    (r"1 \pm \sqrt{19}", r"\{1-\sqrt{19}, 1+\sqrt{19}\}", r"1 + \sqrt{19}"),
    ("x=1, y=2", "y = 2, x = 1", "x = 2, y = 1"),
    ("(1,2)", "x = 1, y = 2", "(2,1)"),
    ("(1,2),(3,4)", r"(x, y) = (3, 4) \text{ or } (1, 2)", "(1,4),(3,2)"),
    ("(3,4]", r"3 < \lambda \leq 4", "[3,4]"),
    (r"a \leqslant 2", r"(-\infty, 2]", "a < 2"),
    (r"(-\infty,0) \cup (1,+\infty)", r"\{x \mid x > 1 \text{ or } x < 0\}", "(0,1)"),
    (r"x \neq 1", r"(-\infty,1) \cup (1,\infty)", "x = 1"),
    ("f(z)=z+1", r"f(x) = 1 + x \text{ for all } x \in \mathbb{R}", "f(x) = x"),
    ("y = 2x + 3", "2x - y + 3 = 0", "2x + y = 3"),
    ("x + y < 1", "2 - 2y > 2x", "x + y > 1"),
    (r"\begin{pmatrix} 1/5 \\ -2 \end{pmatrix}", "(0.2, -2)", "(-2, 0.2)"),
    (r"\begin{pmatrix}1&2\\3&4\end{pmatrix}", r"\begin{bmatrix} 1 & 2 \\ 3 & 2^2 \end{bmatrix}", "(1,2,3,4)"),
    (r"135^\circ", r"\frac{3\pi}{4}", r"135\%"),
    (r"60.7^\circ", r"60^\circ 42'", r"60^\circ"),
    (r"15\mbox{ cm}^2", "15 square centimeters", r"15 \text{ m}^2"),
    ("5", r"5 \text{ apples}", r"5 \text{ million}"),
    ("5", "She has 5 apples", "It is not 5"),
    ("12", r"12^{\text{th}}", "12x"),
    ("52_8", "52_{8}", "52_9"),
    ("5:8", r"\frac58", "8:5"),
    (r"\text{4:30 p.m.}", r"4:30 \text{ PM}", r"4:30 \text{ a.m.}"),
    ("4:30", "04:30", "2:15"),
    (r"\text{(C)}", "C", "D"),
    (r"\text{east}", "East", "seat"),
]


@pytest.mark.parametrize(("gold", "right", "wrong"), KINDS)
def test_kinds_of_answer(gold, right, wrong):
    assert same_answer(gold, right)
    assert not same_answer(gold, wrong)


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        (r"\boxed{1}, no wait: \boxed{\frac{1}{2}}", r"\frac{1}{2}"),
        (r"\boxed{7}" + " And so on." * 500, "7"),
        (r"\boxed{\left\{ x \right.}", r"\left\{ x \right."),
        (r"$x = \boxed{1}$ or $x = \boxed{2}$", "1, 2"),
        (r"\boxed{1}, or rather \boxed{2", None),
        (r"\boxed{}", None),
        (r"<think>\boxed{1}</think>\boxed{2}", "2"),
        (r"<think>\boxed{1}</think>I cannot say.", None),
        (r"\boxed{1}</think>I cannot say.", None),
        (r"<think>It is \boxed{1}", None),
        ("Working.\nAnswer: 12\n\nAsk me anything else.", "12"),
        ("**Final Answer:**\n\n$$\nx+1\n$$", "$$\nx+1\n$$"),
        ("**Answer: 12**", "12"),
        ("3 + 4 = 7\nA: 7", "7"),
        ("3 + 4 = 7\n#### 7\n", "7"),
        ("The final answer is $7$. I hope it is correct.", "$7$."),
        ("\\boxed{6}\nThat was a slip.\nAnswer: 7", "7"),
        ("\\boxed{6}\nThe final answer is in the box.", "6"),
        ("\\boxed{6}\n#### 2. Check", "6"),
        ("Suppose the answer is 7.\nThen we would", None),
        ("So we get 7", None),
    ],
)
def test_final_answer(response, answer):
    assert final_answer(response) == answer


def test_last_boxed():
    assert last_boxed(r"\boxed{1} \boxed {\frac{1}{2} } }") == r"\frac{1}{2}"
    assert last_boxed(r"\boxed{1} \boxed{2") is None
    assert last_boxed("2") is None


@pytest.mark.parametrize(
    ("response", "gold", "reward"),
    [
        ("3 + 4 = 7.", "7", 1),
        ("7, or 8", "7", 0),
        ("10-3", "3", 1),
        ("It is -3", "3", 0),
        ("$1,250.00", "1250", 1),
        ("<think>7", "7", 0),
        ("9007199254740992", "9007199254740993", 0),
        ("9" * 5000, "7", 0),
        ("", "7", 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_last_number(response, gold, reward):
    assert last_number_reward(response, Problem("p", "", gold)) == reward


@given(st.integers(-(10**40), 10**40), st.sampled_from(["{}", "{:,}", "{}.0", r"\text{{{}}}", "x = {}", "{} apples"]))
def test_integers_are_exact(number, form):
    assert same_answer(str(number), form.format(number))
    assert not same_answer(str(number + 1), form.format(number))


@given(st.fractions(max_denominator=999), st.fractions(max_denominator=999), st.integers(1, 9))
def test_fractions_match_only_when_equal(first: Fraction, second: Fraction, factor):
    gold = rf"\frac{{{first.numerator}}}{{{first.denominator}}}"
    assert same_answer(gold, f"{first.numerator * factor}/{first.denominator * factor}")
    assert same_answer(gold, f"{second.numerator}/{second.denominator}") == (first == second)


PIECES = [*"012xd(){}[],=<|:%$_.&/ -", r"\frac", r"\pm", r"\text{", r"\{", r"\}", r"\cup", r"\approx", r"\in", " or "]
nonsense = st.lists(st.sampled_from(PIECES), max_size=12).map("".join) | st.text(max_size=12)


@given(st.lists(st.tuples(nonsense, nonsense), min_size=10, max_size=10))
def test_nonsense_is_never_an_error(pairs):
    for gold, answer in pairs:
        assert math_reward(f"Answer: {answer}", Problem("p", "", gold)) in (0, 1)


def test_no_answer_reaches_eval():
    # sympy evaluates strings in this one function, whoever passes them to it.
    script = """
import sys
import sympy.parsing.sympy_parser as parser
from flowbal.tasks.grading.equivalence import same_answer
evaluated = []
parser.eval_expr = lambda code, *_: evaluated.append(code)
for answer in sys.argv[1:]:
    same_answer("x + 1.5", answer)
assert not evaluated, evaluated
"""
    code = "print(1)"
    forms = ["%s", r"\text{%s}", r"\operatorname{%s}(1)", r"\variable{%s}", "x_{%s}", r"\hat{%s}", r"\gcd(%s, 2)"]
    answers = [form % code for form in forms] + [text for kind in KINDS for text in kind]
    subprocess.run([sys.executable, "-c", script, *answers], check=True)
