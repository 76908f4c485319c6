import pytest


@pytest.fixture(scope="session", autouse=True)
def needs_a_gpu():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("torch sees no CUDA GPU")
