"""Opening a saved guard without its model's library, where an earlier command has left briefs."""

import logging
import os
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

from shiftguard.core import files, plain_tensors
from shiftguard.core.digests import digest
from shiftguard.errors import require, root_cause
from shiftguard.guard import saving
from shiftguard.guard.guard import Guard
from shiftguard.guard.loading import guard_of
from shiftguard.guard.saved import SavedGuard
from shiftguard.models import Need, TappedModel
from shiftguard.models.accelerate import graphs, shipping
from shiftguard.models.brief import Brief, require_suitable
from shiftguard.models.encoder import paired_with
from shiftguard.models.record import ModelRecord
from shiftguard.models.stand_in import StandIn
from shiftguard.parts import Part

_KEPT = 64

log = logging.getLogger("shiftguard")


class Briefs(Part, tag="briefs"):
    model: Brief
    encoder: Brief | None = None


def load_quickly(folder: Path, device: str | None) -> Guard | None:
    """A guard that can judge, or None if it must be loaded in the usual way."""
    if device != "cpu" and (device or torch.cuda.is_available()):
        return None
    try:
        with plain_tensors():
            return _with_stand_ins(folder)
    except Exception as error:  # the usual way names the cause, if it is the user's to mend
        log.info("The model's library is loaded, since %s.", root_cause(error))
        return None


def leave_briefs(folder: Path, guard: Guard) -> None:
    """For the next command on this guard, as it was saved in `folder`. It never fails."""
    model = guard.model
    if guard.adapter or isinstance(model, StandIn):
        return
    try:
        needs = [need for need in guard.fitted.needs(model) if need.joins_the_pass]
        require_suitable(model, needs)
        if model.encoder:
            require_suitable(model.encoder, ())
        place, record = _place(folder), ModelRecord.of(model)
        with plain_tensors():
            briefs = Briefs(_brief(model, record, needs))
            if model.encoder and record.encoder:
                briefs.encoder = _brief(model.encoder, record.encoder, ())
        shutil.rmtree(place, ignore_errors=True)  # which may be damaged
        saving.write(place, briefs)
        for old in sorted(place.parent.iterdir(), key=os.path.getmtime)[:-_KEPT]:
            shutil.rmtree(old)
    except Exception as error:  # of the model's code on seeded inputs, or of the disk
        log.info("The next command loads the model's library too, since %s.", root_cause(error))


def _brief(model: TappedModel, record: ModelRecord, needs: Collection[Need]) -> Brief:
    assert not isinstance(record.fingerprint, str)
    return Brief.of(model, record.fingerprint, needs)


def _with_stand_ins(folder: Path) -> Guard:
    place = _place(folder)
    require(place.exists(), "no earlier command has left a brief")
    briefs, saved = saving.read(place, Briefs), saving.read(folder, SavedGuard)
    require(place == _place(folder) and not saved.stream.adapter, "it needs the module")

    @cache
    def opened() -> TappedModel:
        log.info("The model's library is loaded, since a batch or a method needs the module.")
        with plain_tensors():
            return saved.restore(folder, None, None, "cpu")[0]

    model = _stand_in(saved.model, briefs.model, opened)
    if saved.model.encoder and briefs.encoder:
        second = _stand_in(saved.model.encoder, briefs.encoder, lambda: opened().encoder)
        model = paired_with(model, second)
    return guard_of(saved.around(model))


def _stand_in(record: ModelRecord, brief: Brief, opened: Callable[[], Any]) -> TappedModel:
    require(record.preprocess and record.fingerprint == brief.digests, "it needs the module")
    assert record.preprocess is not None
    return record.completed(StandIn(brief, record.preprocess, opened))


def _place(folder: Path) -> Path:
    """Another guard, place or version of a library has other briefs."""
    versions = [graphs.own_version(), *map(_version, shipping.LIBRARIES)]
    key = digest((folder / saving.MANIFEST).read_bytes(), str(folder.resolve()), versions)
    return files.cache_folder() / "briefs" / key


def _version(library: str) -> str | None:
    with suppress(PackageNotFoundError):
        return version(library)
    return None
