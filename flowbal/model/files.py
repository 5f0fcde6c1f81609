"""Finds a model's files and checks that flowbal can score it exactly. Needs no torch."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flowbal.errors import InputError
from flowbal.storage import user_path

FAMILIES = ("qwen3", "qwen2", "llama")
LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope")
# Neither code nor pickles are fetched.
SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
CPU_CACHE_BYTES = 4 << 30  # the most that a sampler on a CPU keeps of keys and values
FINGERPRINT_SAMPLES, FINGERPRINT_BYTES = 64, 4096


@dataclass(frozen=True)
class Shape:
    """A model's sizes, and the arithmetic that follows from them."""

    layers: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    tied: bool
    positions: int

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Shape":
        heads = config["num_attention_heads"]
        return cls(
            layers=config["num_hidden_layers"],
            hidden=config["hidden_size"],
            mlp=config["intermediate_size"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_dim=config.get("head_dim") or config["hidden_size"] // heads,
            vocabulary=config["vocab_size"],
            tied=config.get("tie_word_embeddings", False),
            positions=config["max_position_embeddings"],
        )

    @property
    def layer_parameters(self) -> int:
        return self.hidden * (2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.mlp)

    @property
    def parameters(self) -> int:
        return self.layers * self.layer_parameters + (1 if self.tied else 2) * self.vocabulary * self.hidden

    @property
    def kv_values_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim

    def forward_flop(self, tokens: int, earlier_tokens: int = 0, scored: bool = True) -> float:
        """For `tokens` new tokens that also attend to `earlier_tokens`."""
        attention = 4 * self.heads * self.head_dim * (earlier_tokens + tokens / 2)
        head = 2 * self.vocabulary * self.hidden if scored else 0
        return tokens * (self.layers * (2 * self.layer_parameters + attention) + head)


@dataclass(frozen=True)
class ModelFiles:
    name: str
    folder: Path
    shape: Shape
    stop_ids: tuple[int, ...]  # as declared by the model; the tokenizer may add one

    def fingerprint(self) -> str:
        return fingerprint(self.folder)


def fingerprint(folder: Path) -> str:
    """Tells other weights under the same name apart, from samples spread over their files."""
    digest = hashlib.sha256()
    for path in sorted(folder.glob("*.safetensors")):
        with path.open("rb") as file:
            for sample in range(FINGERPRINT_SAMPLES):
                file.seek(path.stat().st_size * sample // FINGERPRINT_SAMPLES)
                digest.update(file.read(FINGERPRINT_BYTES))
    return digest.hexdigest()


def check_model_name(name: str) -> None:
    path = user_path(name)
    looks_local = name.startswith((".", "/", "~")) or name.count("/") > 1 or path.exists()
    if looks_local and not (path / "config.json").is_file():
        raise InputError(f"model.name: {name} is not a folder with a config.json")


def find_model(name: str, *, weights: bool = True) -> ModelFiles:
    """Downloads from the hub unless `name` is a folder. The config is checked before any weights are fetched."""
    check_model_name(name)
    folder = _fetch(name, SMALL_FILES)
    try:
        config = json.loads((folder / "config.json").read_bytes())
        generation = folder / "generation_config.json"
        declared: list[dict[str, Any]] = [config, json.loads(generation.read_bytes()) if generation.is_file() else {}]
        _check_supported(name, config)
        shape = Shape.of(config)
    except (OSError, json.JSONDecodeError, KeyError) as error:
        raise InputError(f"model.name: cannot read the config of {name}: {error!r}") from None
    if weights and not any(_fetch(name, [*SMALL_FILES, "model*.safetensors"]).glob("*.safetensors")):
        raise InputError(f"model.name: {name} has no safetensors weights")
    ends = [settings.get("eos_token_id") for settings in declared]
    stop_ids = {token for end in ends if end is not None for token in (end if isinstance(end, list) else [end])}
    return ModelFiles(name, folder, shape, tuple(sorted(stop_ids)))


def _fetch(name: str, patterns: list[str]) -> Path:
    if user_path(name).is_dir():
        return user_path(name).resolve()
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:
        reason = str(error).strip().splitlines()[0]
        raise InputError(f"model.name: {name} is no folder, and the hub did not serve it: {reason}") from None


def _check_supported(name: str, config: dict[str, Any]) -> None:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope_type = rope.get("rope_type", rope.get("type"))
    if config.get("model_type") not in FAMILIES:
        reason = f"its architecture is {config.get('model_type')}, not one of {', '.join(FAMILIES)}"
    elif config.get("use_sliding_window") or "sliding_attention" in (config.get("layer_types") or ()):
        reason = "it uses sliding-window attention"
    elif rope_type in LENGTH_DEPENDENT_ROPE:
        reason = f"its {rope_type} position encoding changes with the batch's length"
    elif config.get("quantization_config"):
        reason = "its weights are quantised"
    else:
        return
    raise InputError(f"model.name: {name} cannot be scored exactly: {reason}")
