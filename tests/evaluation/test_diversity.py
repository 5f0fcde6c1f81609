"""Against a judge on loopback, for which a response's first word is its strategy."""

import json
import math
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from flowbal.cli import main
from flowbal.evaluation.diversity import Mix, diversity
from flowbal.evaluation.results import Attempt, Result, append_result
from tests.evaluation.folders import recipe, write_results, write_run

KEY = "sk-made-up-for-this-test"


def completion(content):
    return 200, {
        "choices": [{"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": content}}]
    }


def sound_reply(messages):
    question = messages[1]["content"]
    if attempt := re.search(r"<attempt>\n(.*)\n</attempt>", question, re.DOTALL):
        reply = {"valid": attempt[1] != "42", "strategy": attempt[1].encode(errors="replace").decode()}
    else:
        clusters = {}
        for number, summary in json.loads(re.search(r"<summaries>(.*)</summaries>", question, re.DOTALL)[1]).items():
            clusters.setdefault(summary.split()[0], []).append(int(number))
        reply = {"clusters": [{"strategy": "same name", "attempts": numbers} for numbers in clusters.values()]}
    return completion(f"<think>{{hm}}</think>```json\n{json.dumps(reply)}\n```")


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request | {"key": self.headers["Authorization"], "path": self.path})
        status, reply = self.server.reply(request["messages"])
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def judge(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {"OPENAI_API_KEY": KEY, "XDG_CACHE_HOME": str(tmp_path / "cache"), "no_proxy": "*"}.items():
        monkeypatch.setenv(name, value)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.reply = [], sound_reply
        server.options = {"endpoint": f"http://127.0.0.1:{server.server_port}/v1", "model": "judge"}
        server.command = ["diversity", *(f"--{name}={value}" for name, value in server.options.items())]
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def write(path, *problems, seed=0):
    """A response that ends in `?` is wrong."""
    for index, texts in enumerate(problems):
        attempts = [Attempt(text, not text.endswith("?"), 1, True) for text in texts]
        append_result(path, Result(str(index), f"problem {index}", "GOLD", seed, attempts))
    return path


def test_mix_of_known_shares():
    assert Mix.of("aaaa") == Mix(0, 1, 1, 0)
    assert Mix.of("abcd") == Mix(0.75, 4, 0.25, pytest.approx(1))
    assert Mix.of("aabc") == Mix(0.625, 3, 0.5, pytest.approx(1.5 * math.log(2) / math.log(4)))


def test_figures_and_paired_records(judge):
    write("a.jsonl", ["sum 1", "sum 2", "area 1", "guess ?"], ["sum 1", "area ?", "42", ""], ["sum \ud83d"] * 4)
    write("a.jsonl", ["not", "judged"], seed=1)
    write("b.jsonl", ["sum 1", "sum 2", "sum 3", "sum 4"], ["sum 1", "area 1", "42", "42"], ["a", "b", "c", "d"])
    report = diversity("a.jsonl", "b.jsonl", **judge.options)
    first, second = report.targets
    assert (first.correct.mean.simpson, first.correct.mean.clusters) == pytest.approx((4 / 9 / 2, 1.5))
    assert first.all.mean.simpson == pytest.approx((0.625 + 0.5 + 0) / 3)
    assert (first.correct.covered, first.all.covered, first.problems[1].strategies[2:]) == (2, 3, [None, None])
    assert (second.correct.wins_ties_losses, second.all.wins_ties_losses) == ((1, 0, 1), (1, 1, 1))
    assert "model-labelled by judge" in str(report) and "2/3" in str(report)
    assert {(one["path"], one["key"], one["model"], one["temperature"]) for one in judge.requests} == {
        ("/v1/chat/completions", f"Bearer {KEY}", "judge", 0)
    }


def test_questions_are_cached_and_reveal_neither_grades_nor_order(judge, tmp_path, capsys):
    write("a.jsonl", ["sum 1", "area 1", "sum 2"])
    attempts = [Attempt(text, False, 9, False) for text in ("sum 2", "area 1", "sum 1")]
    append_result("b.jsonl", Result("other id", "problem 0", "another answer", 0, attempts))
    assert main([*judge.command, "a.jsonl"]) == 0 and len(judge.requests) == 4
    assert main([*judge.command, "b.jsonl"]) == 0 and len(judge.requests) == 4
    cached = list((tmp_path / "cache" / "flowbal" / "judge").iterdir())
    assert len(cached) == 4 and not any(KEY in path.read_text() for path in cached)
    cached[0].write_text("{torn")
    capsys.readouterr()
    assert main([*judge.command, "a.jsonl", "--json"]) == 0 and len(judge.requests) == 5
    assert json.loads(capsys.readouterr().out)["targets"][0]["correct"]["mean"]["clusters"] == 2
    assert main([*judge.command, "a.jsonl", "--model", "another"]) == 0 and len(judge.requests) == 9


def test_requests_overlap(judge):
    together = threading.Barrier(3, timeout=10)

    def reply(messages):
        if "<attempt>" in messages[1]["content"]:
            together.wait()
        return sound_reply(messages)

    judge.reply = reply
    diversity(write("a.jsonl", ["a", "b", "c"]), concurrency=3, **judge.options)
    assert not together.broken


@pytest.mark.parametrize("attempts", [[1], [1, 1, 2], [1, 2, 3], ["1", "2"], None])
def test_a_reply_that_is_no_partition_is_asked_for_again(judge, attempts):
    bad = completion(attempts and json.dumps({"clusters": [{"strategy": "x", "attempts": attempts}]}))
    judge.reply = lambda messages: bad if "<summaries>" in messages[-1]["content"] else sound_reply(messages)
    assert diversity(write("a.jsonl", ["a", "b"]), **judge.options).targets[0].all.mean.clusters == 2
    assert "cannot be used" in judge.requests[-1]["messages"][-1]["content"]


@pytest.mark.parametrize("refusal", [completion("No."), completion('{"valid": true}'), (400, {"error": "too long"})])
def test_a_problem_that_cannot_be_judged_is_named_and_asked_again_later(judge, capsys, refusal):
    write("a.jsonl", ["a", "b"], ["a", "huge"])
    judge.reply = lambda messages: refusal if "huge" in messages[1]["content"] else sound_reply(messages)
    assert main([*judge.command, "a.jsonl"]) == 1
    printed = capsys.readouterr().out
    assert "Not judged: a.jsonl, 1" in printed and "1/2" in printed
    judge.requests, judge.reply = [], sound_reply
    assert main([*judge.command, "a.jsonl"]) == 0 and len(judge.requests) == 2


@pytest.mark.parametrize(("code", "status"), [(401, 2), (200, 2), (500, 1), (400, 1)])
def test_a_failing_server_is_reported_without_the_key(judge, capsys, code, status):
    judge.reply = lambda messages: (code, {"error": {"message": f"refused {KEY}"}})
    assert main([*judge.command, write("a.jsonl", ["a", "b"])]) == status
    assert KEY not in "".join(capsys.readouterr())


def test_a_run_offers_its_one_set_with_several_responses(judge, tmp_path, capsys):
    run = write_run(tmp_path / "run", recipe())
    assert main([*judge.command, "run"]) == 2 and "several responses" in capsys.readouterr().err
    folder = run / "benchmarks" / "step-000004"
    write_results(folder / "math.jsonl", [1, 0])
    write(folder / "aime24.jsonl", ["a", "b"])
    assert diversity(run, **judge.options).targets[0].file == str(folder / "aime24.jsonl")
    write(folder / "aime25.jsonl", ["a", "b"])
    assert main([*judge.command, "run"]) == 2 and "'aime24', 'aime25'" in capsys.readouterr().err
    assert main([*judge.command, "run", "--benchmark", "aime25"]) == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("missing", "no such run"),
        ("--seed 3", "only 0"),
        ("--concurrency 0", "concurrency"),
        ("--temperature nan", "temperature"),
        ("--cache a.jsonl", "cannot keep"),
        ("--endpoint 127.0.0.1:{port}", "plain URL"),
        ("--endpoint http://me:" + KEY + "@127.0.0.1:{port}/v1", "plain URL"),
    ],
)
def test_bad_input_sends_nothing(judge, capsys, arguments, cause):
    write("a.jsonl", ["a", "b"])
    assert main([*judge.command, "a.jsonl", *arguments.format(port=judge.server_port).split()]) == 2
    message = capsys.readouterr().err
    assert cause in message and KEY not in message and not judge.requests
