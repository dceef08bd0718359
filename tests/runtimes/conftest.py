import io

import pytest
from onnxscript import ir

from shiftguard.models.accelerate import conversion, graphs, shipping


@pytest.fixture
def converting_here(monkeypatch):
    """Spares each test the start of a process. Gives the passes that were converted."""
    jobs = []

    def built(job):
        jobs.append(shipping.unpacked(io.BytesIO(shipping.packed(job))))
        return ir.to_proto(conversion.without_weights(jobs[-1])).SerializeToString()

    monkeypatch.setattr(graphs, "built", built)
    monkeypatch.setattr(graphs, "cached", lambda job: None)
    return jobs
