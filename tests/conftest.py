import os
from pathlib import Path

import pytest
from hypothesis import settings

for name, value in {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}.items():
    os.environ[name] = value

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_data():
    """Public data sets, which are kept beside the checkout rather than in it."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not beside the checkout")
    return folder


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    """By family. Qwen3's head is tied to its embedding; the others' are not."""
    from tests.support.tiny import CONFIGS, make_model

    return {family: make_model(tmp_path_factory.mktemp(family), family, tied=family == "qwen3") for family in CONFIGS}


@pytest.fixture(scope="session")
def tiny_model(tiny_models):
    return tiny_models["qwen3"]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if torch.cuda.device_count() < item.get_closest_marker("gpu").kwargs.get("count", 1):
            pytest.skip("needs more CUDA devices")
