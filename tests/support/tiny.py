"""Tiny random models with a tokenizer made on the spot, and recipes for them."""

import json
import string
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models

from flowbal.recipe.loader import load_recipe

SPECIAL = ["<bos>", "<end>", "<stop>", "<user>", "<assistant>"]
BOS, END, STOP = 0, 1, 2
TEMPLATE = (
    "<bos>{% for m in messages %}<user>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% if enable_thinking is false %}~{% endif %}{% endif %}"
)
CONFIGS = {"qwen3": transformers.Qwen3Config, "qwen2": transformers.Qwen2Config, "llama": transformers.LlamaConfig}
REWARD = f"{Path(__file__).with_name('rewards.py')}:coin"


def make_tokenizer():
    from tokenizers.processors import TemplateProcessing

    pieces = [*SPECIAL, *string.ascii_letters, *string.digits, *" \n+?.,:[]~\\{}", "ab"]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [("a", "b")]))
    core.decoder = decoders.Fuse()
    core.add_special_tokens(SPECIAL)
    core.post_processor = TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", BOS)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<bos>", eos_token="<end>", pad_token="<end>"
    )
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def make_model(folder, family="qwen3", tied=True, seed=0, spread=0.08, dtype=torch.float32, **changes):
    """Its files set traps: dropout, two end tokens, a pad token that is one of them, and extreme sampling defaults."""
    tokenizer = make_tokenizer()
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "head_dim": 32,
        "vocab_size": len(tokenizer),
    }
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048} | changes
    config = CONFIGS[family](
        **sizes, tie_word_embeddings=tied, attention_dropout=0.5, bos_token_id=BOS, eos_token_id=END
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.copy_(spread * torch.randn(weight.shape, generator=generator) + ("norm" in name))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    traps = {"eos_token_id": [END, STOP], "temperature": 0.01, "top_k": 1, "top_p": 0.1, "repetition_penalty": 2.0}
    (Path(folder) / "generation_config.json").write_text(json.dumps(traps | {"max_new_tokens": 2}))
    return Path(folder)


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def settings(model, output):
    return {
        "steps": 3,
        "output_dir": str(output),
        "deterministic": True,
        "model": {"name": str(model), "dtype": "float32"},
        "data": {"train": {"source": "sums", "max_problems": 10}},
        "reward": REWARD,
        "rollout": {"prompts_per_step": 4, "responses_per_prompt": 4, "max_response_tokens": 12, "temperature": 0.7},
        "learner": {"lr": 1e-3},
        "eval": {"every": 0},
        "cluster": {"device": "cpu"},
        "checkpoint": {"every": 1},
    }


def recipe(model, output, *overrides):
    return load_recipe(settings(model, output), overrides)
