"""Tells people of a heal, a stop and the finish, through apprise. A receiver never holds the job up."""

import logging
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any

import tenacity

from ..system.text import printable
from . import text
from .events import Event
from .report import Report

_SECONDS_AT_THE_END = 4.0  # for the last alert, once the ranks have gone
_MOST_WAITING = 20


def alert_for(event: Event, report: Report) -> tuple[str, str, str] | None:
    """Return the kind, title and body. They are drawn from the record, so they hold no secrets."""
    job = f"healrun job {report['id']}"
    if event["event"] == "remedies":
        attempt = report["attempts"][-1]
        return "warning", f"{job} is healing", "\n".join([text.failure(attempt), *map(text.remedy, event["remedies"])])
    if event["event"] != "end":
        return None
    failures = [text.failure(attempt) for attempt in report["attempts"][-1:] if attempt["cause"]]
    kind = {"succeeded": "success", "failed": "failure"}.get(report["outcome"], "warning")
    body = "\n".join([*failures, *text.closing(report)]) or "it needed no help"
    return kind, f"{job} {'was ' if kind == 'warning' else ''}{report['outcome']}", body


class Alerts:
    """This sends the user's notifications from a thread, so that a slow service cannot stall the job."""

    def __init__(self, urls: Sequence[str], warn: Callable[[str], None]) -> None:
        """`warn` is called from other threads. Each receiver has one, so that a slow one delays no other."""
        self._warn = warn
        self._queues: list[queue.Queue[tuple[str, str, str] | None]] = [queue.Queue() for _ in urls]
        self._threads = [
            threading.Thread(target=self._deliver, args=pair, daemon=True)
            for pair in zip(urls, self._queues, strict=True)
        ]
        self._importing = threading.Lock()
        for thread in self._threads:
            thread.start()

    def on_event(self, event: Event, report: Report) -> None:
        if alert := alert_for(event, report):
            for waiting in self._queues:
                if waiting.qsize() < _MOST_WAITING or event["event"] == "end":
                    waiting.put(alert)

    def close(self, wait: Callable[[Callable[[], bool], float], object]) -> None:
        for waiting in self._queues:
            waiting.put(None)
        wait(lambda: not any(thread.is_alive() for thread in self._threads), _SECONDS_AT_THE_END)

    def _deliver(self, url: str, waiting: "queue.Queue[tuple[str, str, str] | None]") -> None:
        service = url.partition(":")[0][:20] if "://" in url else "that"  # the rest of the URL is a secret
        with self._importing:
            import apprise

            logging.getLogger("apprise").setLevel(logging.CRITICAL + 1)
            receiver: Any = apprise.Apprise()
            if not receiver.add(url):
                return self._warn(f"no alerts will be sent: apprise cannot use the {service} URL of --notify")
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_result(lambda sent: not sent) | tenacity.retry_if_exception_type(),
            stop=tenacity.stop_after_attempt(3),
            wait=tenacity.wait_exponential(0.5),
            retry_error_callback=lambda _: self._warn(f"an alert did not reach the {service} receiver"),
        )
        while alert := waiting.get():
            kind, title, body = alert
            retrying(receiver.notify, printable(body), title, kind, body_format="text")
