"""Loads a model with transformers, and gives it an adapter with peft."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from flowbal.errors import InputError
from flowbal.recipe.schema import Lora


def load_model(folder: Path, dtype: str) -> Any:
    """On the host, with dropout off for good."""
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=getattr(torch, dtype), use_safetensors=True, trust_remote_code=False, output_loading_info=True
    )
    if report["missing_keys"]:
        raise InputError(f"model.name: {folder} lacks the weights {', '.join(sorted(report['missing_keys'])[:3])}")
    return model.eval()


def lora_config(lora: Lora) -> Any:
    from peft import LoraConfig

    return LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=list(lora.targets), task_type="CAUSAL_LM")


def add_adapter(model: Any, lora: Lora) -> None:
    """In place. Afterwards only the adapter is trainable."""
    from peft import inject_adapter_in_model

    inject_adapter_in_model(lora_config(lora), model)


def adapter_layers(model: Any) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "lora_A")]


@contextmanager
def switched_off(layers: Sequence[Any]) -> Iterator[None]:
    """peft's own switch also flips requires_grad, under DeepSpeed's feet."""
    for layer in layers:
        layer._disable_adapters = True
    yield
    for layer in layers:
        layer._disable_adapters = False


def adapter_file_name(parameter_name: str) -> str:
    """What peft's files, which vLLM reads too, call an adapter parameter."""
    return "base_model.model." + parameter_name.replace(".default.", ".")
