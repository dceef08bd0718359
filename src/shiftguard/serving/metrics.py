"""Prometheus metrics. No label takes its value from a request, so their number is fixed."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from shiftguard.guard.verdict import Verdict


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ours: dict[str, Any] = {"namespace": "shiftguard", "registry": self.registry}
        ProcessCollector(registry=self.registry)
        self.requests = Counter("requests", "Answers to POST /check.", ["status"], **ours)
        self.seconds = Histogram("request_seconds", "Time to answer POST /check.", **ours)
        self.queue = Gauge("queue", "Requests being read, waiting or running.", **ours)
        self._rows = Counter("rows", "Rows, by their verdict.", ["verdict"], **ours)
        self._uncalibrated = Counter("uncalibrated_rows", "Rows outside the promise.", **ours)
        sizes = [2**power for power in range(11)]
        self._batches = Histogram("batch_rows", "Rows judged at once.", buckets=sizes, **ours)
        self._alarm = Gauge("drift_alarm", "1 while the drift alarm is raised.", **ours)
        self._evidence = Gauge("drift_evidence", "The drift alarm fires at 1.", **ours)

    def count(self, verdict: Verdict) -> None:
        errors = sum(error is not None for error in verdict.error)
        flagged = errors if verdict.unknown is None else int(verdict.unknown.sum())
        counts = {"known": len(verdict) - flagged, "unknown": flagged - errors, "error": errors}
        for name, count in counts.items():
            self._rows.labels(name).inc(count)
        if verdict.calibrated is not None:
            self._uncalibrated.inc(int((~verdict.calibrated).sum()) - errors)
        self._batches.observe(len(verdict))

    def show_drift(self, status: dict[str, Any] | None) -> None:
        if status:
            self._alarm.set(status["alarm"])
            self._evidence.set(status["evidence"])
