import os

import pytest
import torch

from shiftguard.core import files
from shiftguard.models.accelerate import accelerator, graphs

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
torch.set_num_threads(1)  # the models are tiny, and threads only get in each other's way


# Or a slow machine would change its runtime in the middle of a test. `warm_up` still does.
accelerator.LOAD_AFTER = accelerator.BUILD_AFTER = float("inf")


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    """No command leaves a conversion running, either."""
    folder = tmp_path_factory.mktemp("cache")
    (folder / "graphs").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "cache_folder", lambda: folder)
        patch.setattr(graphs, "ordered", lambda job: "no graph")
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
