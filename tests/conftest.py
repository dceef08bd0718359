import os

import pytest
import torch

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
torch.set_num_threads(1)  # the models are tiny, and threads only get in each other's way


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
