"""Runs Locust in this process, and keeps every answer."""

import csv
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import gevent
from locust import User, stats
from locust.env import Environment
from locust.html import get_html_report

from loadtest.shapes import Shape
from loadtest.streams import TIMEOUT_SECONDS, Answer


class Load:
    """For one run. Open requests may finish after its end, so that none escapes the count."""

    def __init__(self, url: str, users: Sequence[type[User]], report: Path | None = None) -> None:
        self.answers: list[Answer] = []
        self._report = report
        self._environment = Environment(
            user_classes=list(users), host=url, stop_timeout=2 * TIMEOUT_SECONDS
        )
        self._environment.events.request.add_listener(self._keep)
        self._runner = self._environment.create_local_runner()

    def follow(self, shape: Shape) -> None:
        self._environment.shape_class, shape.runner = shape, self._runner
        with self._recording():
            self._runner.start_shape()
            self._runner.shape_greenlet.join()

    @contextmanager
    def steady(self, num_users: int) -> Iterator[None]:
        with self._recording():
            self._runner.start(num_users, spawn_rate=num_users)
            yield

    @contextmanager
    def _recording(self) -> Iterator[None]:
        history = gevent.spawn(stats.stats_history, self._runner)
        try:
            yield
        except BaseException:
            self._environment.stop_timeout = 0
            raise
        finally:
            self._runner.quit()
            history.kill()
        for crash in self._runner.exceptions.values():
            raise RuntimeError(f"A user crashed: {crash['msg']}\n{crash['traceback']}")
        if self._report:
            self._write_report(self._report)

    def _keep(self, answer: Answer | None, **_: object) -> None:
        if answer:
            self.answers.append(answer)

    def _write_report(self, folder: Path) -> None:
        html = get_html_report(self._environment, show_download_link=False)
        (folder / "report.html").write_text(html, encoding="utf-8")
        tables = stats.StatsCSV(self._environment, stats.PERCENTILES_TO_REPORT)
        for name, write in (("stats", tables.requests_csv), ("failures", tables.failures_csv)):
            with (folder / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
                write(csv.writer(file))
