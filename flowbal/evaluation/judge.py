"""Asks a model behind an OpenAI-compatible endpoint for JSON. Replies are checked, asked for again, and cached."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from flowbal.errors import InputError, RunError, blaming
from flowbal.terminal import printable

KEY_VARIABLE = "OPENAI_API_KEY"
TRIES = 3
Reply = TypeVar("Reply")


class NoVerdict(Exception):
    """The judge has no usable reply to one question, though it may to others."""


class Judge:
    def __init__(self, endpoint: str, model: str, temperature: float, cache: str | Path | None) -> None:
        _check_endpoint(endpoint)
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):  # the HTTP library's own message would quote it
            raise InputError(f"{KEY_VARIABLE} has characters that no key has")
        if not model.strip() or not 0 <= temperature <= 2:
            raise InputError("the judge needs a model name, and a temperature from 0 to 2")
        self.endpoint, self.model, self.temperature = endpoint.rstrip("/"), model, float(temperature)
        self.cache = Path(cache or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "flowbal/judge")).expanduser()
        with blaming(f"cannot keep the judge's replies in {self.cache}", OSError):
            self.cache.mkdir(parents=True, exist_ok=True)

        import openai

        # The client itself retries rate limits and server faults. Local servers need no key, but the client wants one.
        self._client = openai.OpenAI(base_url=self.endpoint, api_key=self._key or "none", max_retries=4)

    def close(self) -> None:
        self._client.close()

    def ask(self, instructions: str, question: str, parse: Callable[[str], Reply]) -> Reply:
        """`parse` takes the reply's JSON, and raises ValueError to say what is wrong with it."""
        messages = [{"role": "system", "content": instructions}, {"role": "user", "content": question}]
        request = json.dumps([self.endpoint, self.model, self.temperature, messages])
        path = self.cache / f"{hashlib.sha256(request.encode()).hexdigest()}.json"
        try:
            return parse(path.read_text(encoding="utf-8"))
        except (FileNotFoundError, ValueError):
            pass
        for _ in range(TRIES):
            # Models wrap their JSON in thinking, fences or a sentence.
            text = self._complete(messages).rpartition("</think>")[2]
            payload = text[text.find("{") : text.rfind("}") + 1]
            try:
                reply = parse(payload)
            except ValueError as error:
                # At temperature 0 the same question would only get the same reply.
                fault = str(error)
                complaint = f"That reply cannot be used: {fault}\nReply again, with the JSON object alone."
                messages += [
                    {"role": "assistant", "content": text or "(empty)"},
                    {"role": "user", "content": complaint},
                ]
                continue
            with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=self.cache, delete=False) as file:
                file.write(payload)
            Path(file.name).replace(path)
            return reply
        raise NoVerdict(f"no valid reply in {TRIES} tries: {self._quote(fault)}")

    def _complete(self, messages: list[dict[str, str]]) -> str:
        import openai

        # A model can emit half a surrogate pair, which UTF-8 cannot carry.
        sent: Any = [
            message | {"content": message["content"].encode(errors="replace").decode()} for message in messages
        ]
        try:
            reply = self._client.chat.completions.create(model=self.model, messages=sent, temperature=self.temperature)
            return str(reply.choices[0].message.content or "")
        except openai.APIStatusError as error:
            cause = self._quote(error.message)
            if error.status_code in (400, 413, 422):  # such as a response too long for the judge
                raise NoVerdict(cause) from None
            if error.status_code in (401, 403, 404):
                raise InputError(f"check the endpoint, the model's name and {KEY_VARIABLE}: {cause}") from None
            raise RunError(f"the judge at {self.endpoint} failed: {cause}") from None
        except openai.APIError as error:
            raise RunError(f"no reply from the judge at {self.endpoint}: {self._quote(error.message)}") from None
        except (AttributeError, IndexError, TypeError, ValueError):
            raise InputError(f"{self.endpoint} does not reply with chat completions; does it lack /v1?") from None

    def _quote(self, text: str) -> str:
        """Servers like to repeat a key that they refuse."""
        return printable(text.replace(self._key, "[key]") if self._key else text)[:300]


def _check_endpoint(endpoint: str) -> None:
    try:
        url = urlsplit(endpoint)
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0 and endpoint.isprintable()
    except ValueError:
        valid = False
    if not valid or "@" in url.netloc or url.query or url.fragment:  # not quoted, since it may hold a secret
        raise InputError(f"the endpoint is a plain URL, as in http://localhost:8000/v1; a key goes in {KEY_VARIABLE}")
