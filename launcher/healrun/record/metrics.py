"""Serves the job's figures to Prometheus. They are a view of the record and the status, made at each scrape."""

import time
from collections import Counter
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from .report import Report, remedies_in_force
from .status import StatusFile

_OF_A_RANK = {
    "step": ("step", "Steps made since the job began"),
    "rate": ("steps_per_second", "Over the last 30 seconds"),
    "completed": ("collectives_completed", "In this attempt"),
    "memory": ("memory_bytes", "Resident, with the rank's loader workers"),
    "gpu_memory": ("gpu_memory_bytes", "In use on the rank's GPU"),
}


class _Figures(Collector):
    """This gives Prometheus the job's current figures at each request."""

    def __init__(self, report: Report, status: StatusFile) -> None:
        self._report = report
        self._status = status

    def collect(self) -> Iterator[Metric]:
        report = self._report
        attempts = list(self._report["attempts"])
        yield GaugeMetricFamily("healrun_attempt", "The number of the attempt under way", len(attempts))
        yield GaugeMetricFamily("healrun_standbys", "Standbys that are ready on this node", report["standbys"])
        failures = CounterMetricFamily("healrun_failures", "Failed attempts", labels=["cause"])
        for cause, count in Counter(attempt["cause"] for attempt in attempts if attempt["cause"]).items():
            failures.add_metric([cause], count)
        yield failures
        remedies = GaugeMetricFamily("healrun_remedy_in_force", "1 for each", labels=["name", "grade"])
        for remedy in remedies_in_force(report):
            remedies.add_metric([remedy["name"], remedy["grade"]], 1)
        yield remedies
        ranks = self._status.current_ranks()
        stalled = min((rank["stall"]["seconds"] if rank["stall"] else 0 for rank in ranks), default=0)
        yield GaugeMetricFamily("healrun_stalled_seconds", "0 unless this node's ranks have stalled", stalled)
        if saved := self._status.checkpoint if self._status.attempt == len(attempts) else report["checkpoint"]:
            yield GaugeMetricFamily("healrun_checkpoint_step", "Of the last good checkpoint", saved["step"])
            yield GaugeMetricFamily("healrun_checkpoint_age_seconds", "Its age", time.time() - saved["time"])
        for key, (name, meaning) in _OF_A_RANK.items():
            gauge = GaugeMetricFamily(f"healrun_rank_{name}", meaning, labels=["rank"])
            for rank in (rank for rank in ranks if rank[key] is not None):
                gauge.add_metric([str(rank["rank"])], rank[key])
            yield gauge


def serve(host: str, port: int, report: Report, status: StatusFile) -> None:
    """Serve the metrics from threads of their own. This may raise OSError."""
    registry = CollectorRegistry()
    registry.register(_Figures(report, status))
    start_http_server(port, host, registry)
