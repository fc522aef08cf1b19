"""These tests compare with Python on a GPU. With TORCHRIG_TEST_DEVICE=cpu they run without one."""

import os

import pytest
import torch

DEVICE = os.environ.get("TORCHRIG_TEST_DEVICE", "cuda")


@pytest.fixture(scope="session", autouse=True)
def device():
    if DEVICE == "cuda" and not torch.cuda.is_available():
        pytest.skip("it needs a GPU")
    # TF32 would round by the algorithms that cuDNN chooses.
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    return "cuda:0" if DEVICE == "cuda" else DEVICE
