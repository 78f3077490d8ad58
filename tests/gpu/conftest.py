"""Nothing in this folder has run on a GPU. Most of it repeats tests that do run on a CPU."""

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def _there_is_a_gpu():
    if not torch.cuda.is_available():
        pytest.exit(
            f"these tests need an NVIDIA GPU, and torch {torch.__version__} sees none. Check "
            "`nvidia-smi`, and that this is a CUDA build of torch.",
            returncode=pytest.ExitCode.USAGE_ERROR,
        )
