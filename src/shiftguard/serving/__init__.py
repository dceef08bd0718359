"""An HTTP server for a guard: inputs in, verdicts out."""

from shiftguard.errors import extra

with extra("serve"):
    from shiftguard.serving.app import create_app
    from shiftguard.serving.listening import listen, run
    from shiftguard.serving.requests import Limits
    from shiftguard.serving.state import StateFolder

__all__ = ["Limits", "StateFolder", "create_app", "listen", "run"]
