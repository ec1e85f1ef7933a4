import pytest
import torch


@pytest.fixture
def device():
    """The GPU where there is one, so that these tests cover its timers with no edits."""
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
