"""The saved form of a guard: guard.json and one safetensors file. It is data, and never code.

The tensor file is named by its checksum and guard.json is replaced last, so at every moment of a
save the folder holds either the old guard or the new one. Saves take turns. A load takes no lock,
so that it works in a read-only folder.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import pydantic
import safetensors.torch
import xxhash

from shiftguard.core.files import LOCK, PARTIAL_PREFIX, locked, replacing
from shiftguard.errors import ShiftguardError, first_line, require
from shiftguard.guard.encoding import Encoder, decode
from shiftguard.guard.migration import from_format_1
from shiftguard.parts import Part

FORMAT = 2
MANIFEST = "guard.json"
_TENSORS = "tensors-{}.safetensors"
_CHANGING = ".changing"
P = TypeVar("P", bound=Part)


class Manifest(pydantic.BaseModel):
    format: int
    written_by: str
    checksum: str = pydantic.Field(pattern="^[0-9a-f]{16}$")  # of the tensor file
    content: dict[str, Any]


def require_free(folder: Path) -> None:
    """Only an empty folder or a saved guard may be written to."""
    if not folder.exists():
        return
    require(folder.is_dir(), f"{folder} is a file. Choose a new folder for the guard.")
    if not all(_is_replaceable(path) or path.name == LOCK for path in folder.iterdir()):
        try:
            Manifest.model_validate_json((folder / MANIFEST).read_bytes())
        except (OSError, ValueError):
            raise ShiftguardError(
                f"{folder} holds other files and no saved guard. Choose a new folder."
            ) from None


def write(folder: Path, part: Part) -> None:
    require_free(folder)
    encoder = Encoder()
    content = encoder.encode(part)
    blob = safetensors.torch.save(encoder.tensors)
    manifest = Manifest(
        format=FORMAT,
        written_by=f"shiftguard {version('shiftguard')}",
        checksum=xxhash.xxh3_64_hexdigest(blob),
        content=content,
    )
    tensors = folder / _TENSORS.format(manifest.checksum)
    with locked(folder):
        with replacing(tensors) as path:
            path.write_bytes(blob)
        with replacing(folder / MANIFEST) as path:
            path.write_text(json.dumps(manifest.model_dump(), indent=1), encoding="utf-8")
        for path in folder.iterdir():
            if _is_replaceable(path) and path != tensors:
                path.unlink()


@contextmanager
def changing(folder: Path) -> Iterator[None]:
    """Held from a load to the save, or one of two changes at once would be lost."""
    try:
        with locked(folder / _CHANGING) if (folder / MANIFEST).is_file() else nullcontext():
            yield
    finally:
        with suppress(OSError):
            (folder / _CHANGING).rmdir()


def read(folder: Path, kind: type[P]) -> P:
    require(
        (folder / MANIFEST).is_file(),
        f"{folder} is not a saved guard: it has no {MANIFEST}. Make one with `shiftguard fit`.",
    )
    try:
        manifest, blob = _read_files(folder)
        if xxhash.xxh3_64_hexdigest(blob) != manifest.checksum:
            raise ValueError("its tensors fail their checksum")
        tensors = safetensors.torch.load(blob)
        content = (
            from_format_1(manifest.content, tensors) if manifest.format == 1 else manifest.content
        )
        part = decode(content, tensors)
        if not isinstance(part, kind):
            raise TypeError(f"it holds a {type(part).__name__}")
        return part
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ShiftguardError(
            f"The guard in {folder} is damaged ({type(error).__name__}: {first_line(error)}). "
            "Restore it from a copy, or fit it again."
        ) from error


def _read_files(folder: Path) -> tuple[Manifest, bytes]:
    """Starts again if a save has replaced the manifest, and deleted its tensors, meanwhile."""
    while True:
        began_with = revision(folder)
        fields = json.loads((folder / MANIFEST).read_bytes())
        require(
            fields["format"] <= FORMAT,
            f"{folder} has format {fields['format']}, and this version reads up to {FORMAT}. "
            "Upgrade shiftguard.",
        )
        manifest = Manifest.model_validate(fields)
        try:
            return manifest, (folder / _TENSORS.format(manifest.checksum)).read_bytes()
        except FileNotFoundError:
            if revision(folder) == began_with:
                raise


def revision(folder: Path) -> tuple[int, int]:
    """Changes with every save."""
    status = (folder / MANIFEST).stat()
    return status.st_ino, status.st_mtime_ns


def _is_replaceable(path: Path) -> bool:
    return path.match(_TENSORS.format("[0-9a-f]" * 16)) or path.name.startswith(PARTIAL_PREFIX)
