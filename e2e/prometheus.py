"""A real Prometheus on the loopback interface, for tests and benchmarks."""

import contextlib
import re
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import requests
import yaml

from e2e.harness import HarnessError, tools, wait_for


def program(name: str) -> Path:
    return tools.debian("prometheus", "promtool") / "usr/bin" / name


def promtool(*arguments: str | Path, stdin: str = "") -> str:
    command = [program("promtool"), *arguments]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)
    if done.returncode:
        raise HarnessError(f"promtool exited with {done.returncode}: {done.stdout}{done.stderr}")
    return done.stdout


def stamped(page: str, time: float, **target: str) -> Iterator[str]:
    """A /metrics page as samples to backfill, with the labels of the target that it was scraped from."""
    extra = "".join(f'{label}="{value}",' for label, value in target.items())
    for line in page.splitlines():
        if not line.startswith("#"):
            yield f"{line.replace('{', '{' + extra, 1)} {time:.3f}\n"


class Prometheus:
    def __init__(self, url: str):
        self.url = url
        self._session = requests.Session()
        self._session.trust_env = False

    def get(self, path: str, **params: Any) -> requests.Response:
        response = self._session.get(self.url + path, params=params, timeout=60)
        if not response.ok:
            raise HarnessError(f"Prometheus answered {response.status_code} to {params}: {response.text}")
        return response

    def query(self, query: str, time: float | None = None) -> list[tuple[dict[str, str], float]]:
        result = self.get("/api/v1/query", query=query, time=time).json()["data"]["result"]
        return [(series["metric"], float(series["value"][1])) for series in result]

    def by(self, label: str, query: str) -> dict[str, float]:
        """The sum of the query's series for each value of the label."""
        return {labels.get(label, ""): value for labels, value in self.query(f"sum by ({label}) ({query})")}

    def queries_served(self) -> int:
        """By its own count."""
        pattern = r'^prometheus_http_requests_total\{.*handler="/api/v1/query(?:_range)?"\} (\d+)$'
        return sum(map(int, re.findall(pattern, self.get("/metrics").text, re.MULTILINE)))


@contextlib.contextmanager
def running(
    folder: Path, config: Mapping[str, Any] | None = None, history: Iterable[str] | None = None
) -> Iterator[Prometheus]:
    """`history` is samples in the OpenMetrics format, each series' in order of time."""
    data, log = folder / "data", folder / "prometheus.log"
    data.mkdir(parents=True)
    if history is not None:
        with (folder / "history.txt").open("w", encoding="utf-8") as file:
            file.writelines(history)
            file.write("# EOF\n")
        promtool("tsdb", "create-blocks-from", "openmetrics", "--max-block-duration=20000h", file.name, data)
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(dict(config or {})))
    flags = {
        "config.file": folder / "prometheus.yaml",
        "storage.tsdb.path": data,
        "storage.tsdb.retention.time": "100y",
        "web.listen-address": "127.0.0.1:0",
        "web.external-url": "http://localhost",
    }
    with log.open("w") as output:
        command = [program("prometheus"), *(f"--{name}={value}" for name, value in flags.items())]
        process = subprocess.Popen(command, stdout=output, stderr=output)

    def address() -> str | None:
        text = log.read_text()
        if process.poll() is not None:
            raise HarnessError(f"Prometheus exited with {process.returncode}: {text[-2000:]}")
        found = re.search(r'"Listening on" address=(\S+)', text)
        return found[1] if found and "Server is ready" in text else None

    try:
        yield Prometheus(f"http://{wait_for(address, 'Prometheus to start', explain=log.read_text)}")
    finally:
        process.kill()
        process.wait()
