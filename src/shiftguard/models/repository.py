"""The files of a model: in a folder, or on the hub at one revision."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from shiftguard.core.digests import digest
from shiftguard.errors import ShiftguardError, first_line, require

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
_SETTINGS = ("*config*.json", "modules.json", "[0-9]_*/*")  # the last are sentence-transformers'
_WEIGHT_FILES = {".pt", ".pth", ".pt2", ".ckpt", ".bin", ".safetensors", ".onnx", ".gguf"}
_WEIGHT_FILES |= {".pkl", ".pickle", ".joblib", ".h5", ".keras", ".npz", ".tar", ".zip", ".json"}


@dataclass(frozen=True)
class Repository:
    """A file counts as absent only if the hub has said so, now or when the cache was filled."""

    name: str  # a hub name, or a folder's absolute path
    revision: str | None = None  # a commit, on the hub

    @classmethod
    def open(cls, model: str | os.PathLike[str], revision: str | None = None) -> Self:
        """A branch, by default the main one, is taken at its newest commit or its cached one."""
        name, path = os.fspath(model), Path(model).expanduser()
        if name and path.is_dir():
            return cls(str(path.resolve()))
        require(
            not path.is_file(),
            f"{name} is a file. Pass the folder that save_pretrained wrote. For a checkpoint, load "
            "it into its nn.Module and pass that, or package.module:function on the command line.",
        )
        require(
            not is_local(model),
            f"There is no model folder {name!r}, and what reads as a path is not looked up on the "
            "hub. Check the path. For a checkpoint file, load it into its nn.Module and pass that.",
        )
        is_commit = revision and re.fullmatch("[0-9a-f]{40}", revision)
        return cls(name, revision if is_commit else cls(name, revision)._commit())

    @classmethod
    def if_any(cls, name: str) -> Self | None:
        """What a module says that it came from, which may be gone."""
        from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError

        if not name or (is_local(name) and not Path(name).expanduser().is_dir()):
            return None
        try:
            return cls.open(name)
        except ShiftguardError as error:
            if isinstance(error.__cause__, RepositoryNotFoundError | HFValidationError):
                return None
            raise

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_absolute()

    def find(self, file: str) -> Path | None:
        if self.is_folder:
            return path if (path := Path(self.name, file)).is_file() else None
        import huggingface_hub as hub
        from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

        with loading(self.name):
            if self.revision and self._is_known_to_lack(file):
                return None
            try:
                return Path(hub.hf_hub_download(self.name, file, revision=self.revision))
            except RemoteEntryNotFoundError:
                return None
            except LocalEntryNotFoundError as error:
                # A mirror may not say why it has no file. This call caches its list of files.
                with suppress(LocalEntryNotFoundError):
                    small = [CONFIG, ADAPTER_CONFIG]
                    hub.snapshot_download(self.name, revision=self.revision, allow_patterns=small)
                if self._is_known_to_lack(file):
                    return None
                cached = hub.try_to_load_from_cache(self.name, CONFIG, revision=self.revision)
                remedy = f", such as {Path(cached).parent}" if isinstance(cached, str) else ""
                raise ShiftguardError(
                    f"Cannot load the model {self.name!r}: the hub does not answer for its {file}, "
                    "which is not in the cache. Check the name on huggingface.co (timm's start "
                    f"with timm/) and the network, or pass a local folder{remedy}."
                ) from error

    def require(self, file: str) -> Path:
        path = self.find(file)
        require(path, f"{self.name} has no {file}. Pass a folder of a saved model.")
        assert path is not None
        return path

    def read_json(self, file: str, required: bool = False) -> Any:
        path = self.require(file) if required else self.find(file)
        with loading(self.name):
            return json.loads(path.read_bytes()) if path else None

    def settings_digest(self) -> str:
        """Of the files that say how its module is built. Those of a commit never change."""
        folder, patterns = Path(self.name), _SETTINGS if self.is_folder else ()
        files = sorted(x for pattern in patterns for x in folder.glob(pattern) if x.is_file())
        with loading(self.name):
            return digest(self.revision, {str(x): x.read_bytes() for x in files})

    def _commit(self) -> str:
        from huggingface_hub import try_to_load_from_cache

        with loading(self.name):
            is_adapter = isinstance(try_to_load_from_cache(self.name, ADAPTER_CONFIG), str)
        path = self.find(ADAPTER_CONFIG if is_adapter else CONFIG) or self.find(ADAPTER_CONFIG)
        return (path or self.require(CONFIG)).parent.name

    def _is_known_to_lack(self, file: str) -> bool:
        import huggingface_hub as hub
        from huggingface_hub.errors import CachedRepoTreeNotFoundError

        if cached := hub.try_to_load_from_cache(self.name, file, revision=self.revision):
            return not isinstance(cached, str)
        try:
            listed = hub.get_cached_repo_tree(self.name, revision=self.revision)
        except CachedRepoTreeNotFoundError:
            return False
        return all(entry.path != file for entry in listed)


def is_local(model: str | os.PathLike[str]) -> bool:
    """Whether it reads as a path, which must never be looked up on the hub."""
    from huggingface_hub import try_to_load_from_cache

    path = Path(model)
    if not isinstance(model, str) or path.exists() or path.suffix.lower() in _WEIGHT_FILES:
        return True
    marked = model.startswith((".", "/", "~")) or model.endswith("/") or "\\" in model
    if marked or len(path.parts) > 2:
        return True
    if len(path.parts) < 2 or not path.parent.is_dir():
        return False
    with suppress(ValueError):  # a folder may share its name with a publisher
        return not try_to_load_from_cache(model, CONFIG)
    return True


@contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        yield
    except (ShiftguardError, MemoryError):
        raise
    except Exception as error:  # the hub's clients raise from several unrelated hierarchies
        reason = first_line(error).partition(". ")[0].removesuffix(".")
        remedy = "Check the files in that folder."
        if not Path(name).is_absolute():
            remedy = (
                "Check the name on huggingface.co (timm's start with timm/) and the network, or "
                "pass a local folder."
            )
        raise ShiftguardError(f"Cannot load the model {name!r}: {reason}. {remedy}") from error
