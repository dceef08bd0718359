"""The processes that torchrun started. One process alone is a group of one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shiftguard.errors import ShiftguardError, first_line, require

# The others wait while the first rank fits. A rank that dies is noticed at once, by torchrun.
_TIMEOUT = timedelta(hours=24)


def launched_ranks() -> int:
    """How many there are. A cluster may set WORLD_SIZE for a lone process; torchrun sets more."""
    return int(os.environ["WORLD_SIZE"]) if dist.is_torchelastic_launched() else 1


def claim_gpu(device: str | None) -> None:
    """Makes "cuda" mean this rank's own GPU. It comes before the model is loaded."""
    if launched_ranks() == 1 or device == "cpu" or not torch.cuda.is_available():
        return
    local, count = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    require(device in (None, "cuda"), "Each rank takes a GPU of its own. Pass --device cuda.")
    require(local < count, f"There are {count} GPUs here. Start that many ranks, or use the cpu.")
    torch.cuda.set_device(local)


class Ranks:
    def __init__(self, device: torch.device) -> None:
        self.size, self.rank, self.connected = launched_ranks(), 0, True
        if self.size > 1:
            with self._talking():
                backend = "nccl" if device.type == "cuda" else "gloo"
                dist.init_process_group(backend, timeout=_TIMEOUT)
            self.rank = dist.get_rank()

    def broadcast(self, message: Any = None) -> Any:
        """The first rank's message."""
        box = [message]
        if self.size > 1:
            with self._talking():
                dist.broadcast_object_list(box)
        return box[0]

    def gather(self, message: Any) -> list[Any]:
        """On the first rank, every rank's message."""
        messages = [message] * self.size
        if self.size > 1:
            with self._talking():
                dist.gather_object(message, messages if self.rank == 0 else None, dst=0)
        return messages

    def close(self) -> None:
        if self.size > 1 and self.connected:
            dist.destroy_process_group()

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self.connected = False
            raise ShiftguardError(
                f"Lost contact with another rank ({first_line(error)[:200]}). "
                "Run the same command again to resume."
            ) from error
