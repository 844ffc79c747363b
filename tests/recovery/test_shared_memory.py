"""Ranks on the CPU get their shared memory privately, and no death leaves it behind or makes a peer wait."""

import contextlib
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from support.harness import Server, is_alive, wait_for


def regions(pid):
    """Returns the inodes of the shared memory that a process has mapped."""
    maps = Path(f"/proc/{pid}/maps").read_text()
    return set(re.findall(r"(\d+) +/memfd:/ipc-channel-shared-memory", maps))


def named_sockets(pid):
    """Returns the addresses of a process's Unix sockets, at which another process could connect."""
    opened = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            opened.add(os.readlink(descriptor))
    sockets = [line.split() for line in Path("/proc/net/unix").read_text().splitlines()[1:]]
    return [fields[7] for fields in sockets if len(fields) > 7 and f"socket:[{fields[6]}]" in opened]


def has_device_thread(pid):
    return any(name.read_text() == "device\n" for name in Path(f"/proc/{pid}/task").glob("*/comm"))


def test_each_replica_has_memory_of_its_own_that_never_had_a_name(tmp_path):
    # A folder's time changes even for a file that is deleted again at once.
    os.utime(tmp_path, ns=(0, 0))
    in_dev_shm = set(os.listdir("/dev/shm"))
    with Server("--tp", 2, "--dp", 2, env={"TMPDIR": str(tmp_path)}) as server:
        workers = server.workers()
        first, second, third, fourth = map(regions, workers)
        assert len(first) == 1 and first == second != third == fourth
        assert regions(server.process.pid) == set()
        assert [name for pid in [server.process.pid, *workers] for name in named_sockets(pid)] == []
        os.kill(server.process.pid, signal.SIGKILL)
        wait_for(lambda: not any(map(is_alive, workers)), "the ranks to die with the router")
    assert tmp_path.stat().st_mtime_ns == 0 and set(os.listdir("/dev/shm")) <= in_dev_shm


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_before_the_hand_over_costs_one_more_restart(tmp_path, victim):
    # While the library to preload is a pipe, new processes wait before their first instruction.
    library = tmp_path / "library"
    with Server("--tp", 2, env={"LD_PRELOAD": str(library)}) as server:
        expected = server.complete("a", max_tokens=3)
        before = server.workers()
        os.mkfifo(library)
        with library.open("r+b", buffering=0):
            server.kill_and_wait(0)
            held = wait_for(lambda: all(pids := server.workers()) and pids != before and pids, "new processes")
            os.kill(held[victim], signal.SIGSTOP)
            library.unlink()
        if victim == 0:
            wait_for(lambda: has_device_thread(held[1]), "the second rank to start")
        else:
            wait_for(lambda: regions(held[0]), "the first rank to make the memory")
        assert regions(held[victim]) == set()
        os.kill(held[victim], signal.SIGKILL)
        server.wait_recovered(2)
        assert re.findall(r"ERROR \[router\] rank (\d) exited", server.log()) == ["0", str(victim)]
        assert server.complete("a", max_tokens=3) == expected


def test_ranks_start_although_a_preloaded_library_has_a_thread(tmp_path, server):
    """Profilers and some allocators start one before the program's first instruction."""
    source = """
        #include <pthread.h>
        #include <unistd.h>
        static void *idle(void *unused) { for (;;) pause(); }
        __attribute__((constructor)) static void start(void) { pthread_t id; pthread_create(&id, 0, idle, 0); }
    """
    library = tmp_path / "thread.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-pthread", "-xc", "-", "-o", library], input=source.encode(), check=True)
    with Server("--tp", 2, env={"LD_PRELOAD": str(library)}) as preloaded:
        assert preloaded.complete("a", max_tokens=3)["text"] == server.complete("a", max_tokens=3)["text"]
