"""After a kill, new ranks wait until the old processes have given back what they held."""

import ctypes
import os
import signal
from contextlib import contextmanager

from faults import CASES, Cell, common_cause, is_ours, ranks_of, send

PTRACE_SEIZE = 0x4206


@contextmanager
def lingering(pid):
    """Like a rank that is stuck in its driver, it cannot be reaped: its tracer has first claim."""
    assert is_ours(pid)
    libc = ctypes.CDLL(None, use_errno=True)
    assert libc.ptrace(PTRACE_SEIZE, pid, None, None) == 0, os.strerror(ctypes.get_errno())
    try:
        yield
    finally:
        os.kill(pid, signal.SIGKILL)
        while os.WIFSTOPPED(os.waitpid(pid, 0)[1]):
            pass


def test_new_ranks_wait_for_the_old_and_one_that_stays_is_named():
    # The wait, of 7 s, is longer than a start-up phase may stand still, which is 6 s.
    with Cell("--tp", 2, "--watchdog-timeout", 14, "--stall-timeout", 1.2) as cell:
        client = cell.ready()
        crashing, staying = client.pids()
        with lingering(staying):
            send([crashing], signal.SIGKILL)
            cluster = client.watch(
                lambda now: (
                    now["incidents_total"] > 1 or (now["state"], now["epoch"]) == ("ready", 2)
                ),
                "a second verdict",
            )
            assert ranks_of(client.nodes[0].process.pid) == [staying]
        incident = cluster["incidents"][1]
        assert (incident["kind"], incident["ranks"]) == ("rank_failed", [1])
        assert f"process, {staying}, has not ended within 7 s" in incident["message"]
        client.once("ready", epoch=3)
        client.check_stream(CASES[0])


def test_a_rank_that_never_goes_ends_the_cell_on_every_node():
    with Cell("--tp", 2, "--watchdog-timeout", 6, "--max-restarts", 1, nodes=2) as cell:
        client = cell.ready()
        crashing, staying = client.pids()
        with lingering(staying):
            send([crashing], signal.SIGKILL)
            client.nodes[1].wait_for_log("has not ended|recovered in")
            assert "recovered in" not in client.nodes[1].log
            cause = common_cause(client.nodes)
    assert cause.startswith("rank 1 on") and f"process, {staying}, has not ended" in cause
