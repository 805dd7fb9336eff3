"""What the benchmarks share: naming the machine, and timing a whole process."""

import os
import platform
import subprocess
import sys
import threading
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_gb: float
    output: str
    cpu_seconds: float  # of the process and all below it; 0 without Linux's /proc
    own_peak_gb: float  # without its children; likewise
    load: float  # the machine's mean load average meanwhile


def machine() -> str:
    info = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    names = [line.split(":")[1].strip() for line in info if line.startswith("model name")]
    return f"{os.cpu_count()} cores of {names[0] if names else platform.processor()}"


def run_python(*arguments: object) -> Cost:
    """From the interpreter's start to its end, as a user waits for it."""
    start = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        watch = _Watch(process.pid)
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    watched = watch.end()
    if status:
        sys.exit(f"{' '.join(command)} failed:\n{output}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Cost(seconds, peak / 1e9, output, *watched)


class _Watch(threading.Thread):
    """Samples /proc, since nobody waits for Ray's workers and so `wait4` leaves them out."""

    def __init__(self, pid: int) -> None:
        super().__init__(daemon=True)
        self._pid, self._ended = pid, threading.Event()
        self._ticks, self._peak_kb, self._loads = {}, 0, [os.getloadavg()[0]]
        self.start()

    def run(self) -> None:
        while not self._ended.wait(0.5):
            self._loads.append(os.getloadavg()[0])
            with suppress(OSError, IndexError):
                status = Path(f"/proc/{self._pid}/status").read_text()
                self._peak_kb = int(status.split("VmHWM:")[1].split()[0])
            children = defaultdict(list)
            ticks = {}
            for path in Path("/proc").glob("[0-9]*"):
                with suppress(OSError):
                    fields = (path / "stat").read_text().rpartition(")")[2].split()
                    children[int(fields[1])].append(int(path.name))
                    ticks[int(path.name)] = int(fields[11]) + int(fields[12])
            family = [self._pid]
            for pid in family:
                family += children[pid]
            self._ticks |= {pid: ticks[pid] for pid in family if pid in ticks}

    def end(self) -> tuple[float, float, float]:
        self._ended.set()
        self.join()
        cpu_seconds = sum(self._ticks.values()) / os.sysconf("SC_CLK_TCK")
        return cpu_seconds, self._peak_kb * 1024 / 1e9, sum(self._loads) / len(self._loads)
