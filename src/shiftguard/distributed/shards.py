"""Finished batches on disk, each named by a digest of everything that it depends on."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import xxhash

from shiftguard.errors import ShiftguardError

_NAME = "[0-9a-f]" * 32 + ".shard"
_CHECKSUM_BYTES = 8

Shard = dict[str, Any]  # the result for one batch: tensors and JSON values


def to_bytes(shard: Shard) -> bytes:
    tensors = {k: x for k, x in shard.items() if torch.is_tensor(x)}
    tensors = {k: x.to("cpu", copy=True).contiguous() for k, x in tensors.items()}
    # The notes name the tensors too, since safetensors forgets their order.
    notes = json.dumps({k: None if k in tensors else x for k, x in shard.items()}).encode()
    return safetensors.torch.save(tensors | {"notes": torch.tensor(np.frombuffer(notes, np.uint8))})


def from_bytes(blob: bytes) -> Shard:
    tensors = safetensors.torch.load(blob)
    return {**json.loads(tensors.pop("notes").numpy().tobytes()), **tensors}


class ShardFolder:
    """A file carries its checksum, so one that a kill cut short is simply computed again."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.was_empty = not any(path.glob(_NAME))

    def read(self, key: str) -> bytes | None:
        try:
            stored = (self.path / f"{key}.shard").read_bytes()
        except OSError:
            return None
        checksum, blob = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        return blob if checksum == xxhash.xxh3_64_digest(blob) else None

    def write(self, key: str, blob: bytes) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / f"{key}.shard").write_bytes(xxhash.xxh3_64_digest(blob) + blob)
        except OSError as error:
            raise ShiftguardError(
                f"Cannot write to {self.path}: {error.strerror}. Name another folder with "
                "--shards, or pass --no-resume."
            ) from error

    def clear(self) -> None:
        """Removes shards only, and the folder if that leaves it empty."""
        with suppress(FileNotFoundError):  # another rank may remove the folder meanwhile
            for path in self.path.glob(_NAME):
                path.unlink(missing_ok=True)
        with suppress(OSError):
            self.path.rmdir()
