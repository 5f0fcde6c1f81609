"""The commands in the docs. All are checked as far as their recipe; `make test-docs` runs those that a CPU can."""

import importlib
import re
import shlex
import shutil
from argparse import ArgumentParser
from pathlib import Path

import pytest

import flowbal
from flowbal.cli import main
from flowbal.run.compare import plan_grid
from tests.support import tiny

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# A GPU, a cluster, a download from the hub, a judge model, or a value that the reader fills in.
BEYOND_REACH = re.compile(r"qwen3-|Qwen/|llama|examples/[234]|/shared/|aime24 |--endpoint|\[--|RECIPE")
STARTS_WORKERS = ("train", "compare", "eval", "check", "export", "diagnose")
PUBLIC = {"math500": "math/math500", "dapo-math-17k.parquet": "math/dapo/dapo-math-17k.parquet"}
PUBLIC |= {name: name for name in ("blocksworld", "game24", "prontoqa")}


def commands(page):
    text = page.read_text().replace("\\\n", " ")
    lines = re.findall(r"^(?: {4})?(?:\$ )?flowbal ((?:[a-z]+)(?: .*)?)$", text, re.M)
    words = [shlex.split(line.partition(" > ")[0], comments=True) for line in lines]
    return [own for own in words if own[0] in flowbal.cli.COMMANDS and "[--" not in " ".join(own)]


def enter(folder, page, monkeypatch):
    """A working directory with the files that the page shows, each in a block that follows its name."""
    monkeypatch.chdir(folder)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (folder / "examples").symlink_to(ROOT / "examples")
    (folder / "responses.jsonl").write_text('{"response": "\\\\boxed{2}", "answer": "2"}\n')
    (folder / "aime.jsonl").write_text('{"problem": "What is 1 + 1?", "answer": "2"}\n')
    for name, text in re.findall(r"`([\w.-]+\.(?:csv|py|yaml))`:\n\n```\w*\n(.*?)```", page.read_text(), re.S):
        (folder / name).write_text(text)


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_commands_parse_their_recipes_load_and_the_quick_ones_run(page, tmp_path, monkeypatch, capsys):
    enter(tmp_path, page, monkeypatch)
    for name, *arguments in commands(page):
        importlib.import_module(f"flowbal.cli.{name}").configure(parser := ArgumentParser())
        parser.parse_intermixed_args(arguments)
        if name in ("train", "check") and "/shared/" not in arguments[0]:
            flowbal.load_recipe(arguments[0], arguments[1:])
        elif name == "compare" and not arguments[0].startswith("runs/"):
            assert plan_grid(arguments[:1], {}, [], [], tmp_path)
        elif name not in (*STARTS_WORKERS, "diversity") and not any(word.startswith((*PUBLIC,)) for word in arguments):
            status, printed = main([name, *arguments]), capsys.readouterr()
            # A page may show a refusal, and then shows its beginning too.
            assert status == 0 or printed.err[:40] in page.read_text(), printed.err


@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_commands_run(page, tiny_model, shared_data, tmp_path, monkeypatch):
    """With a tiny model and two steps."""
    enter(tmp_path, page, monkeypatch)
    for name, path in PUBLIC.items():
        (tmp_path / name).symlink_to(shared_data / path)
    small = [
        f"model.name={tiny_model}",
        "steps=2",
        "eval.responses_per_prompt=2",
        "task={shots: 0, max_step_tokens: 4}",
    ]
    for name, *arguments in commands(page):
        if BEYOND_REACH.search(" ".join(arguments) + " ") or name == "plan":
            continue
        arguments = [word.replace("step-000170", "step-000002") for word in arguments]
        for run in re.findall(r"(?<!\S)runs/(?:mine|a|b)(?![\w-])", " ".join(arguments)):
            if not Path("runs/mine").exists():
                flowbal.train(tiny.recipe(tiny_model, "runs/mine", "steps=2", "model.lora.rank=2"))
            if not Path(run).exists():
                shutil.copytree("runs/mine", run)
        trains = name in ("train", "check") or (name == "compare" and not arguments[0].startswith("runs/"))
        assert main([name, *arguments, *(small if trains else [])]) == 0, arguments
