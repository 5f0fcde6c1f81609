"""From problems to token ids, through the model's own chat template. Training and evaluation share it."""

import hashlib
from collections.abc import Sequence

import numpy as np

from flowbal.errors import InputError, blaming
from flowbal.model.files import ModelFiles
from flowbal.records import Problem, Tokens

ENCODE_BATCH = 1024
THINK = "<think>"
PROMPT_TAIL_TOKENS = 12


def derive_seed(*parts: object) -> int:
    """Every random choice has a seed of its own, so a run has no random state to save."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


class Prompter:
    def __init__(self, files: ModelFiles, thinking: bool) -> None:
        from transformers import AutoTokenizer

        with blaming(f"model.name: cannot load the tokenizer of {files.name}", OSError, ValueError):
            self.tokenizer = AutoTokenizer.from_pretrained(files.folder, trust_remote_code=False)
        self.name, self.thinking, self.core = files.name, thinking, self.tokenizer.backend_tokenizer
        self.core.no_truncation()
        self.core.no_padding()
        self.stop_ids = frozenset({*files.stop_ids, self.tokenizer.eos_token_id} - {None})
        self.control_ids = {
            number: token.content
            for number, token in self.tokenizer.added_tokens_decoder.items()
            if token.special and "think>" not in token.content
        }

    def render(self, problem: Problem, question: str | None = None) -> str:
        """The chat up to where the response begins. `question` stands in for the problem's own."""
        if not self.tokenizer.chat_template:
            raise InputError(f"model.name: {self.name} has no chat template, which only step-wise methods do without")
        turn = "\n".join(filter(None, [problem.problem if question is None else question, problem.instruction]))
        return self.tokenizer.apply_chat_template(
            [*problem.messages, {"role": "user", "content": turn}],
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=self.thinking,
        )

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        return [
            np.array(encoding.ids, np.int32)
            for start in range(0, len(texts), ENCODE_BATCH)
            # The template has put in the special tokens already.
            for encoding in self.core.encode_batch_fast(texts[start : start + ENCODE_BATCH], add_special_tokens=False)
        ]

    def prompts(self, problems: Sequence[Problem]) -> list[Tokens]:
        return self.encode([self.render(problem) for problem in problems])

    def plain(self, text: str) -> Tokens:
        """Text to be continued, outside any chat."""
        return np.array(self.core.encode(text).ids, np.int32)

    def line(self, text: str) -> Tokens:
        """As it follows a colon. By itself it would get a space too many from some tokenizers."""
        colon, whole = self.encode([":", f": {text}\n"])
        return whole[len(colon) :]

    def response_text(self, prompt: Tokens, tokens: Sequence[int]) -> str:
        """If the template opened a thinking block, the text does too, so that a cut-off thought is no answer."""
        decode = self.core.decode
        opened = decode(prompt[-PROMPT_TAIL_TOKENS:].tolist(), skip_special_tokens=False).rstrip().endswith(THINK)
        return (THINK if opened else "") + decode([t for t in tokens if t not in self.control_ids], False)
