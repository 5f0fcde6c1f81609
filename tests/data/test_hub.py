"""The real `datasets` client against a stand-in for the hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

COMMIT = "a" * 40
CARD = """---
configs:
- {config_name: main, data_files: [{split: train, path: train.jsonl}, {split: test, path: test.jsonl}]}
- {config_name: socratic, data_files: [{split: train, path: test.jsonl}]}
---
"""
REPOSITORIES = {
    "openai/gsm8k": {
        "README.md": CARD,
        "train.jsonl": '{"question": "seen", "answer": "Add.\\n#### 1"}\n',
        "test.jsonl": '{"question": "unseen", "answer": "Add.\\n#### 2"}\n',
    },
    "some/script": {"script.py": "import os\nos._exit(4)\n"},
}
CLIENT = """
import json, os, sys
def only_the_stand_in(event, args):
    if event == "socket.getaddrinfo" and args[0] != "127.0.0.1":
        print("would have contacted", args[0], file=sys.stderr, flush=True)
        os._exit(3)
sys.addaudithook(only_the_stand_in)
from flowbal.errors import InputError
from flowbal.recipe.data import Source
from flowbal.tasks.data import load_problems
for role, source in json.loads(sys.argv[1]):
    try:
        loaded = load_problems(Source.model_validate(source), role)
        print(loaded.name, loaded.problems[0].problem, loaded.problems[0].answer)
    except InputError as error:
        print(error)
"""


class Hub(BaseHTTPRequestHandler):
    def reply(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = unquote(urlsplit(self.path).path)
        owner, name, *rest = f"{path}/".split("/datasets/", 1)[-1].split("/")
        repository = f"{owner}/{name}"
        files = REPOSITORIES.get(repository)
        body = None
        if files and rest[0] == "resolve":
            body = files.get(rest[2])
        elif files and rest[0] in ("tree", "paths-info"):
            listing = [{"type": "file", "path": file, "size": len(text), "oid": COMMIT} for file, text in files.items()]
            body = None if rest[2] else json.dumps(listing)
        elif files:
            body = json.dumps({"id": repository, "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]})
        self.send_response(404 if body is None else 200)
        if body is None:
            self.send_header("X-Error-Code", "EntryNotFound" if files else "RepoNotFound")
        data = (body or "").encode()
        self.send_header("Content-Length", str(len(data)))
        self.send_header("ETag", hashlib.sha1(data).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_HEAD = do_POST = reply

    def log_message(self, *args):
        pass


@pytest.fixture
def load_from_hub(tmp_path):
    def load(requests, **variables):
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path), "NO_PROXY": "*"}
        command = [sys.executable, "-c", CLIENT, json.dumps(requests)]
        return subprocess.check_output(command, env=env | {"no_proxy": "*"} | variables, text=True).splitlines()

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield load
        server.shutdown()


def test_splits_subsets_and_refusals(load_from_hub):
    cases = [
        ("train", "GSM8K", "gsm8k seen 1"),
        ("eval", "gsm8k", "gsm8k unseen 2"),
        ("eval", {"source": "openai/gsm8k", "subset": "socratic"}, "gsm8k-socratic unseen 2"),
        ("train", {"source": "gsm8k", "split": "dev"}, "set split to one of: train, test"),
        ("train", "openai/gsm8k", "socratic"),
        ("train", "some/script", "scripts are no longer supported"),
        ("train", "no/such", "no/such: no such file, and it could not be loaded from the hub"),
    ]
    for line, (_, _, expected) in zip(load_from_hub([case[:2] for case in cases]), cases, strict=True):
        assert expected in line


def test_an_unreachable_hub_is_named(load_from_hub):
    [line] = load_from_hub([("eval", "aime24")], HF_HUB_OFFLINE="1")
    assert "could not be loaded from the hub" in line and "HuggingFaceH4/aime_2024" in line
