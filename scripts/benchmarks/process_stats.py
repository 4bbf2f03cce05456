"""Reads the CPU time, memory use and I/O counters of a set of processes from /proc."""

import re
from collections.abc import Iterable
from pathlib import Path


def sum_proc_field(pids: Iterable[int], file_name: str, field: str) -> int:
    """Return the sum over `pids` of the number that follows `field` in /proc/PID/`file_name`."""
    return sum(
        int(re.findall(rf"(?m)^{field}\s*(\d+)", Path(f"/proc/{pid}/{file_name}").read_text())[0]) for pid in pids
    )


def read_memory_mib(pids: Iterable[int]) -> float:
    """Return the proportional set size (PSS), which counts a shared page once."""
    return sum_proc_field(pids, "smaps_rollup", "Pss:") / 1024


def read_thread_cpu_s(pids: Iterable[int]) -> float:
    """Return the CPU time of all live threads, with nanosecond resolution."""
    paths = [path for pid in pids for path in Path(f"/proc/{pid}/task").glob("*/schedstat")]
    return sum(int(path.read_text().split()[0]) for path in paths) / 1e9
