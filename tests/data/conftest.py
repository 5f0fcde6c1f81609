import json
import logging

import pytest


@pytest.fixture(autouse=True)
def own_log_handlers(monkeypatch):
    """The command line points the log at the standard error of the moment, which ends with its test."""
    monkeypatch.setattr(logging.getLogger("flowbal"), "handlers", [])
    monkeypatch.setattr(logging.getLogger("flowbal"), "propagate", True)


@pytest.fixture
def write(tmp_path):
    """Writes bytes, text, or rows as JSON Lines."""

    def write(content, name="set.jsonl"):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write
