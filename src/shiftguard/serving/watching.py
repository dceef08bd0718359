"""Taking up a guard that has been saved again."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path

from shiftguard.errors import first_line
from shiftguard.guard import saving
from shiftguard.guard.guard import Guard
from shiftguard.guard.loading import load

LOOK_SECONDS = 1.0


class GuardFolder:
    """A saved guard that a server watches, and loads again when it is saved again.

    Args:
        folder: What `Guard.save` wrote.
        loader: Opens that folder. For a module of your own, `lambda x: sg.load(x, module)`.
    """

    def __init__(self, folder: Path, loader: Callable[[Path], Guard] = load) -> None:
        self.path, self._loader = Path(folder), loader
        self._seen = self._revision()

    def load(self) -> Guard:
        """Returns the guard that is there now."""
        self._seen = self._revision()
        return self._loader(self.path)

    def follow(self, take_up: Callable[[Guard], None], stop: threading.Event) -> None:
        """Hands over each new guard. One that fails is logged, and the old one goes on.

        Args:
            take_up: Is called with it.
            stop: Ends the watch.
        """
        log = logging.getLogger("shiftguard")
        while not stop.wait(LOOK_SECONDS):
            if self._revision() in (None, self._seen):
                continue
            try:
                take_up(self.load())
                log.warning("Took up the new guard in %s.", self.path)
            except Exception as error:  # the loader may be the user's
                log.error("The new guard in %s was not taken up. %s", self.path, first_line(error))

    def _revision(self) -> tuple[int, int] | None:
        try:
            return saving.revision(self.path)
        except OSError:
            return None
