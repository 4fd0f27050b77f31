"""Two hosts on one machine: network namespaces joined by a veth pair and by nothing else."""

import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest
from cell import eventually


class Host(NamedTuple):
    address: str
    prefix: list[str]  # Runs a command on this host.


@contextmanager
def _holder(command: list[str]) -> Iterator[int]:
    """The id of a process that keeps namespaces alive, until its input closes."""
    with subprocess.Popen([*command, "cat"], stdin=subprocess.PIPE) as process:
        name = Path(f"/proc/{process.pid}/comm")
        eventually(lambda: name.read_text() == "cat\n", "a namespace")
        yield process.pid


def _entering(pid: int) -> list[str]:
    return ["nsenter", "--target", str(pid), "--user", "--net", "--preserve-credentials"]


@contextmanager
def two_hosts(interface: str) -> Iterator[list[Host]]:
    unshare = ["unshare", "--user", "--map-root-user", "--net"]
    ip = shutil.which("ip") or shutil.which("ip", path="/usr/sbin:/sbin")
    if not ip or subprocess.run([*unshare, ip, "link", "set", "lo", "up"], check=False).returncode:
        pytest.skip("this user cannot make network namespaces")
    with ExitStack() as stack:
        first = stack.enter_context(_holder(unshare))
        second = stack.enter_context(_holder([*_entering(first), "unshare", "--net"]))
        hosts = [Host("10.77.0.1", _entering(first)), Host("10.77.0.2", _entering(second))]

        def configure(host: Host, command: str) -> None:
            subprocess.run([*host.prefix, ip, *command.split()], check=True)

        configure(hosts[0], f"link add {interface} type veth peer name {interface} netns {second}")
        for host in hosts:
            configure(host, f"address add {host.address}/24 dev {interface}")
            configure(host, f"link set {interface} up")
            configure(host, "link set lo up")
        yield hosts
