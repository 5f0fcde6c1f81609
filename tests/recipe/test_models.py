"""Models that cannot be scored exactly are refused by name, and none gets to run its own code."""

import json
import shutil

import pytest

from flowbal.errors import InputError
from flowbal.model.files import find_model
from flowbal.model.loading import load_model
from flowbal.tasks.prompts import Prompter


def changed(model, folder, **config):
    path = shutil.copytree(model, folder / "odd-model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return path.parent


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "gemma2"}, "its architecture is gemma2"),
        ({"use_sliding_window": True}, "it uses sliding-window"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "its dynamic position encoding"),
        ({"quantization_config": {"bits": 4}}, "its weights are quantised"),
    ],
)
def test_refused(tiny_model, tmp_path, config, reason):
    with pytest.raises(InputError, match=f"odd-model cannot be scored exactly: {reason}"):
        find_model(str(changed(tiny_model, tmp_path, **config)))


def test_missing_weights_are_not_made_up(tiny_model, tmp_path):
    with pytest.raises(InputError, match=r"lacks the weights lm_head\.weight"):
        load_model(changed(tiny_model, tmp_path, tie_word_embeddings=False), "float32")


def test_pickles_and_remote_code_are_never_run(tiny_model, tmp_path):
    folder = changed(tiny_model, tmp_path, auto_map={"AutoModelForCausalLM": "own.Model", "AutoConfig": "own.Config"})
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    Prompter(find_model(str(folder)), thinking=True)
    assert type(load_model(folder, "float32")).__name__ == "Qwen3ForCausalLM"
    assert not (tmp_path / "ran").exists()
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="no safetensors weights"):
        find_model(str(folder))
