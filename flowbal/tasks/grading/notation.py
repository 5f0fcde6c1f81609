"""Rewrites the many spellings of an answer as one LaTeX dialect. No rule changes a value."""

import re
import unicodedata

PROSE = "\N{PILCROW SIGN}"  # marks where a \text{...} began
DEGREES = "\N{DEGREE SIGN}"
GROUPED_DIGITS = re.compile(r"(?<![\d.,(\[])[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")

_SYMBOLS = str.maketrans(
    {
        "\N{MINUS SIGN}": "-",
        "\N{EN DASH}": "-",
        "\N{MULTIPLICATION SIGN}": r"\times ",
        "\N{MIDDLE DOT}": r"\cdot ",
        "\N{UNION}": r"\cup ",
        "\N{FRACTION SLASH}": "/",
        "\N{IDEOGRAPHIC COMMA}": ",",
        "\N{IDEOGRAPHIC FULL STOP}": ".",
        "\f": r"\f",  # what is left of \frac once some program has read it as an escape
        "\b": r"\b",
    }
    | {sign: rf"\{name} " for sign, name in zip("π∞±∈∀÷", ["pi", "infty", "pm", "in", "forall", "div"], strict=True)}
)
_FUNCTIONS = "sqrt|pi|(?:arc)?(?:sin|cos|tan)|cot|sec|csc|ln|log|exp"

_BEFORE_UNICODE = [
    (r"[⁰¹²³⁴-⁹⁻]+", r"^{\g<0>}"),
    (r"[¼-¾⅐-⅞]", r" \g<0>"),
    (r"(?<=[①-⑳])(?=[①-⑳])", ","),
]
_RULES = [
    (r"\t(?=ext|imes|heta|an|frac)", r"\\t"),
    (r"<sup>(.*?)</sup>", r"^{\1}"),
    # Spacing, sizing and delimiters
    (r"(?<=\d)(?:,\\! ?|\{,\}|\\,| )(?=\d{3}(?![\d/]))", ""),
    (r"\\(?:left|right|[bB]igg?[lr]?)(?![a-zA-Z])\.?|\\(?:display|text)style|\\(?:boxed|rm|bf)\b|\\?[$€£¥]", ""),
    (r"(\\\\)|\\[ ,;:!()\[\]]|\\q?quad|~|\s", r"\1 "),
    (r" +", " "),
    # Synonyms
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\[dt]binom", r"\\binom"),
    (r"\\leq?(?:slant)?(?![a-z])|<=", "≤"),
    (r"\\geq?(?:slant)?(?![a-z])|>=", "≥"),
    (r"\\neq?(?![a-z])", "≠"),
    (r"\\lt(?![a-z])", "<"),
    (r"\\gt(?![a-z])", ">"),
    (r"\\approx", "≈"),
    (r"\\[lc]dots|\.\.\.", r"\\dots"),
    (r"\\mid(?![a-z])", "|"),
    (r"\\(?:emptyset|varnothing)|\\\{ ?\\\}", "∅"),
    (r"\\mathbb ?\{?R\}?(?![_^}])", r"(-\\infty,\\infty)"),
    (r"\\(begin|end)\{(?:[pb]?matrix|array)\}(?:\{[lcr]+\})?", r"\\\1{matrix}"),
    (r"[(\[] ?(\\begin\{matrix\}.*?\\end\{matrix\}) ?[)\]]", r"\1"),
    # Words
    (r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox) ?\{", r"\\text{"),
    (r"\\text\{([ei]|[^{}a-zA-Z\u4e00-\u9fff]*)\}|\\operatorname\{(\w+)\}", r"\1\2"),
    (r"(?<=\d)(?:\^\{?)?(?:\\text\{)?(?:st|nd|rd|th)\}*$", ""),
    (r"_\{?\\text\{ ?([^{}]*)\}\}?", r"_{\1}"),
    (r"\\text\{((?:[^{}]|\{[^{}]*\})*)\}", rf" {PROSE}\1 "),
    (rf"{PROSE} *(?=-?\d)", ""),
    (rf"(?i)(?<=:\d\d) *{PROSE}? *([ap])\.?m\b\.?", rf" {PROSE}\1m"),
    (rf",? *{PROSE}? *(?:(?<![a-zA-Z\\])(?:and|or)(?![a-zA-Z])|[或和])|;", ","),
    (rf"\^ ?(?:\\(?:text)?circ|\{{ ?\\circ ?\}})|\\degree|{PROSE}? *\bdegrees?\b", DEGREES),
    (rf"\\%|{PROSE}? *\bpercent\b", "%"),
    (r"(?<![a-zA-Z\\])(?:[iI]nfinity|inf)\b", r"\\infty"),
    (rf"(?<![a-zA-Z\\])(?:np\.|math\.)?({_FUNCTIONS})(?![a-zA-Z])", r"\\\1"),
    # Arithmetic
    (rf"(\d+) ?{DEGREES} ?(\d+) ?(?:'|\^\{{\\prime\}})$", rf"(\1+\2/60){DEGREES}"),
    (r"\*\*", "^"),
    (r"\\lg(?![a-z])", r"\\log_{10}"),
    (r"\\sqrt\[([3579])\]\{-(\d+)\}", r"(-\\sqrt[\1]{\2})"),  # the real root
    (r"√", r"\\sqrt"),
    (r"(\\sqrt|\^) ?\(((?:[^()]|\([^()]*\))*)\)", r"\1{\2}"),
    (r"(\\sqrt|\^) ?(-?\d+(?:\.\d+)?)", r"\1{\2}"),
    (r"\\frac ?(\d|[a-z]|\{[^{}]*\}) ?(\d|[a-z])", r"\\frac\1{\2}"),
    (r"\\frac ?(\d|[a-z])", r"\\frac{\1}"),
    (r"(?<![\w.^/])(\d+)(?: ?\\frac\{(\d+)\}\{(\d+)\}| +(\d+)/(\d+))", r"(\1+\\frac{\2\4}{\3\5})"),
    (r"(\d*)\.(\d*)\\overline\{(\d+)\}", lambda m: _repeating(*m.groups())),
    (r"(?<=\d)\.(?![\d.])", ""),
    (r"(?<![\d.])\.(?=\d)", "0."),
    (GROUPED_DIGITS, lambda m: m[0].replace(",", "") if ",0" in m[0] else m[0]),  # 1,050 cannot be a list
    (r" +", " "),
]


def tidy(text: str) -> str:
    for pattern, replacement in _BEFORE_UNICODE:
        text = re.sub(pattern, replacement, text)
    text = unicodedata.normalize("NFKC", text).translate(_SYMBOLS)
    for rule in _RULES:
        text = re.sub(*rule, text)  # type: ignore[call-overload]
    return text.strip(" ,^").removesuffix(".").strip()


def _repeating(whole: str, fixed: str, period: str) -> str:
    return rf"({whole or 0}.{fixed}0+\frac{{{period}}}{{{'9' * len(period)}{'0' * len(fixed)}}})"
