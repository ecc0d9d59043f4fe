"""How long a scrape takes with 1,000 GPU processes in real pods, and what it does to Prepare.

A missed target makes the exit status 1.
"""

import argparse
import random
import re
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

from e2e import calls
from e2e.bench.prepare import Row
from e2e.bench.scraper import COMMAND, Span, running, span
from e2e.harness import Cluster, Driver, Namespace, builders, wait_for
from e2e.harness.driver import HTTP_PORT

PROFILE = "h100x8"
CPU_TIMES = Path("/proc/stat")
PROCESS_MIB = 100
ROUND_SECONDS = 0.25
REST_SECONDS = 0.03
LEAD_IN_SCRAPES = 1.25  # Past the usual scrape's end, to reach the ends of longer ones.
SLEEP_SECONDS = 1_000_000
"""Each pod's processes sleep this much plus the pod's number, by which they are found."""

# A thousand `gpu-alloc`s would spin on the simulator's lock. This runs on the node, where the PIDs are valid.
REGISTER = f"""
import sys
from aliquot import sim
gpus = sim.control({PROFILE!r})
for entry in sys.argv[1:]:
    uuid, pid = entry.split("/")
    gpus.add_process(uuid, int(pid), {PROCESS_MIB}, busy=1)
"""


def populate(driver: Driver, ns: Namespace, pods: int, each: int) -> None:
    """Each pod has a claim and a team of its own. The last GPU stays free."""
    uuids = [device["attributes"]["uuid"] for device in driver.devices()[:-1]]
    for number in range(pods):
        name = f"tenant-{number}"
        on_gpu = f'device.attributes["{builders.DRIVER}"].uuid == "{uuids[number % len(uuids)]}"'
        pod = builders.pod(name, name)
        pod["metadata"]["labels"] = {"team": name}
        script = f"for _ in $(seq {each}); do sleep {SLEEP_SECONDS + number} & done; wait"
        pod["spec"]["containers"][0]["command"] = ["sh", "-c", script]
        ns.create(
            builders.claim(name, builders.request(f"{max(each * PROCESS_MIB, 1024)}Mi", cel=on_gpu)), pod
        )
        ns.wait_scheduled(name)

    def sleepers() -> list[str]:
        gpu_of = {str(SLEEP_SECONDS + number): uuids[number % len(uuids)] for number in range(pods)}
        commands = ((pid, " ".join(command).split()) for pid, command in driver.node.processes().items())
        return [
            f"{gpu_of[words[1]]}/{pid}" for pid, words in commands if len(words) == 2 and words[1] in gpu_of
        ]

    wait_for(lambda: len(sleepers()) == pods * each, "every process to start", 60 + pods, explain=ns.describe)
    driver.node.run(sys.executable, "-c", REGISTER, *sleepers())

    def processes() -> float:
        used = re.findall(
            r"^aliquot_pod_memory_used_bytes\S+ (\S+)$", driver.get("/metrics").text, re.MULTILINE
        )
        return sum(map(float, used)) / (PROCESS_MIB << 20)

    wait_for(lambda: processes() == pods * each, "every process to be reported", explain=processes)


def measure(driver: Driver, ns: Namespace, rounds: int) -> list[Row]:
    """Rounds with a scrape alternate with rounds that have none.

    Every other scrape starts with a Prepare. The others start before one, so that it arrives at any point
    of them, however long a scrape takes.
    """
    plugin = calls.Caller(driver.socket())
    claim = calls.allocate(ns, "timed", driver.devices()[-1]["name"], "1Gi")
    scrapes: list[Span] = []
    quiet: list[Span] = []
    scraped: list[Span] = []

    def prepares(last_rest: float) -> Iterator[Span]:
        end = time.monotonic() + ROUND_SECONDS
        while True:
            yield span(plugin.prepare, claim)
            plugin.unprepare(claim)
            if time.monotonic() + REST_SECONDS >= end:
                time.sleep(last_rest)
                return
            time.sleep(REST_SECONDS)

    with running(driver.node.command(*COMMAND, HTTP_PORT), driver.node.env) as scraper:
        alone = []
        for _ in range(20):
            list(prepares(REST_SECONDS))
            scraper.begin()
            alone.append(scraper.result().ms / 1e3)
        longest_lead = min(REST_SECONDS, LEAD_IN_SCRAPES * median(alone))
        # Shuffled, since the longest leads overlap nothing, and the machine's speed drifts.
        for number in random.Random(0).sample(range(1, rounds + 1), rounds):
            for lead in (0, longest_lead * number / (rounds + 1)):
                quiet += prepares(REST_SECONDS - lead)
                scraper.begin()
                if lead:
                    time.sleep(lead)
                scraped += prepares(REST_SECONDS)
                scrapes.append(scraper.result())
    plugin.close()
    samples = sum(line[0] != "#" for line in driver.get("/metrics").text.splitlines())
    return [Row("Samples in a scrape", samples), *judge(scrapes[::2], quiet, scraped, ahead=scrapes[1::2])]


def judge(
    scrapes: list[Span], quiet: list[Span], scraped: list[Span], ahead: Sequence[Span] = ()
) -> list[Row]:
    """`scrapes` started with a Prepare, and `ahead` before one."""
    usual = [each.ms for each in quiet]
    times = [each.ms for each in (*scrapes, *ahead)]
    return [
        Row("Scrape p50", median(times), " ms", 100),
        Row("Slowest scrape", max(times), " ms", 100),
        Row("Prepare p50, never scraped", median(usual), " ms"),
        Row("Slowest Prepare, never scraped", max(usual), " ms"),
        Row("Prepare p50, in the rounds with a scrape", median(each.ms for each in scraped), " ms"),
        *_overlaps("", scrapes, scraped, usual),
        *(_overlaps(" (scrape first)", ahead, scraped, usual) if ahead else ()),
    ]


def _overlaps(which: str, scrapes: Sequence[Span], prepares: list[Span], usual: list[float]) -> list[Row]:
    """Few Prepares meet a scrape, so the median of all would hide a scrape that blocks them."""
    met = ([each.ms for each in prepares if each.overlaps(scrape)] for scrape in scrapes)
    overlapping = [max(times) for times in met if times]
    if not overlapping:
        sys.exit("No Prepare overlapped a scrape, so its effect is unknown; raise --rounds")
    return [
        Row(f"Scrapes that a Prepare overlapped{which}", len(overlapping)),
        Row(f"Those that none did{which}", len(scrapes) - len(overlapping), most=len(scrapes) / 2),
        Row(f"Overlapping Prepare p50{which}", median(overlapping), " ms"),
        Row(f"Its ratio to never scraped{which}", median(overlapping) / median(usual), most=1.1),
        Row(f"The same ratio at p90{which}", _p90(overlapping) / _p90(usual)),
        Row(f"Slowest overlapping Prepare{which}", max(overlapping), " ms"),
    ]


def _p90(times: list[float]) -> float:
    return sorted(times)[len(times) * 9 // 10]


def stolen(before: str, after: str) -> Row:
    """From two readings of /proc/stat. It tells a busy host from a slow scrape, and excuses no miss."""
    first, last = ([int(ticks) for ticks in text.split()[1:9]] for text in (before, after))
    return Row("CPU time taken by the host", 100 * (last[-1] - first[-1]) / (sum(last) - sum(first)), "%")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pods", type=int, default=20)
    parser.add_argument("--processes", type=int, default=50, help="in each pod")
    parser.add_argument("--rounds", type=int, default=400, help="scrapes to time, of each of the two kinds")
    options = parser.parse_args()
    with Cluster.start() as cluster:
        driver, ns = Driver(cluster).use(PROFILE), Namespace(cluster)
        populate(driver, ns, options.pods, options.processes)
        before = CPU_TIMES.read_text()
        rows = [*measure(driver, ns, options.rounds), stolen(before, CPU_TIMES.read_text())]
    print(
        f"| {options.pods * options.processes:,} GPU processes in {options.pods} pods | Measured | Target |"
    )
    print("|---|---|---|", *rows, sep="\n")
    sys.exit(any(row.missed for row in rows))


if __name__ == "__main__":
    main()
