"""The scrape benchmark's scraper, against a server of made-up pages."""

import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from e2e.bench.scraper import COMMAND, running


class Page(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.served.append(time.perf_counter())
        counted = time.time() - self.server.age
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"aliquot_pod_memory_used_bytes{} 1\naliquot_meter_time_seconds{} %r\n" % counted)


@pytest.fixture
def server(monkeypatch, pytestconfig):
    monkeypatch.chdir(pytestconfig.rootpath)
    with HTTPServer(("127.0.0.1", 0), Page) as server:
        server.served, server.age = [], 0
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_each_scrape_is_timed_on_the_callers_clock(server):
    with running([*COMMAND, str(server.server_port)]) as scraper:
        for number in range(2):
            before = time.perf_counter()
            scraper.begin()
            start, end = scraper.result()

            assert before < start < server.served[number] < end < time.perf_counter()


def test_a_stale_page_ends_the_run(server, capfd):
    server.age = 60

    with running([*COMMAND, str(server.server_port)]) as scraper:
        scraper.begin()
        with pytest.raises(SystemExit, match="A scrape failed"):
            scraper.result()
        scraper.begin()
        with pytest.raises(SystemExit, match="A scrape failed"):
            scraper.result()

    assert " s old" in capfd.readouterr().err
