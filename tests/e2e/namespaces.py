"""Hosts on one machine: network namespaces joined by a private bridge and by nothing else."""

import shutil
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import pytest

_IP = shutil.which("ip") or shutil.which("ip", path="/usr/sbin:/sbin") or "ip"

# Keeps its namespaces alive until its input closes. A socket stays in the namespace where it was
# made, so it also makes one for each byte that it reads.
_HOLDER = """
import socket, sys
socket.sethostname(sys.argv[1])
link = socket.socket(fileno=0)
link.send(b".")
while link.recv(1):
    with socket.socket() as made:
        socket.send_fds(link, [b"."], [made.fileno()])
"""


class Host:
    def __init__(self, stack: ExitStack, command: list[str], name: str, address: str) -> None:
        self.name = name
        self.address = address
        self._lock = threading.Lock()
        self._link, theirs = socket.socketpair()
        with theirs:
            words = [*command, "--net", "--uts", sys.executable, "-S", "-c", _HOLDER, name]
            self.pid = stack.enter_context(subprocess.Popen(words, stdin=theirs.fileno())).pid
        stack.enter_context(self._link)
        if not self._link.recv(1):
            raise RuntimeError(f"cannot make the namespaces of {name}")
        # Runs a command on this host.
        self.prefix = ["nsenter", "--target", str(self.pid), "--preserve-credentials"]
        self.prefix += ["--user", "--net", "--uts"]

    def ip(self, *commands: str) -> None:
        batch = "".join(f"{command}\n" for command in commands)
        subprocess.run([*self.prefix, _IP, "-batch", "-"], input=batch, text=True, check=True)

    def socket(self) -> socket.socket:
        """A TCP socket over IPv4 that lives on this host."""
        with self._lock:
            self._link.send(b".")
            return socket.socket(fileno=socket.recv_fds(self._link, 1, 1)[1][0])


class Lan:
    """Hosts named node-0, node-1 and so on. What it cuts is dropped without a word."""

    def __init__(self, stack: ExitStack, count: int, interface: str, ipv6: bool) -> None:
        self.interface = interface
        self._hub = Host(stack, ["unshare", "--user", "--map-root-user"], "hub", "")
        self._hub.ip("link add hub up type bridge")
        self.hosts = []
        for index in range(count):
            address = f"fd77::{index + 1}" if ipv6 else f"10.77.0.{index + 1}"
            host = Host(stack, [*self._hub.prefix, "unshare"], f"node-{index}", address)
            self._hub.ip(
                f"link add port{index} up master hub type veth "
                f"peer name {interface} address {self._mac(index)} netns {host.pid}"
            )
            host.ip(
                f"address add {address}/{64 if ipv6 else 24} dev {interface}" + " nodad" * ipv6,
                f"link set {interface} up",
                "link set lo up",
            )
            self.hosts.append(host)

    @staticmethod
    def _mac(index: int) -> str:
        return f"02:77:00:00:00:{index:02x}"

    def set_plugged(self, index: int, plugged: bool) -> None:
        self._hub.ip(f"link set port{index} " + ("master hub" if plugged else "nomaster"))

    def set_way(self, sender: int, receiver: int, reachable: bool) -> None:
        mac = self._mac(receiver if reachable else 0xFF)
        self.hosts[sender].ip(
            f"neighbour replace {self.hosts[receiver].address} lladdr {mac} "
            f"dev {self.interface} nud permanent"
        )

    def set_pair(self, one: int, other: int, reachable: bool) -> None:
        self.set_way(one, other, reachable)
        self.set_way(other, one, reachable)


@contextmanager
def lan(count: int, interface: str = "eth0", ipv6: bool = False) -> Iterator[Lan]:
    trial = ["unshare", "--user", "--map-root-user", "--net", _IP, "link", "add", "type", "bridge"]
    if not shutil.which(_IP) or subprocess.run(trial, check=False).returncode:
        pytest.skip("this user cannot make network namespaces")
    with ExitStack() as stack:
        yield Lan(stack, count, interface, ipv6)


@contextmanager
def two_hosts(interface: str) -> Iterator[list[Host]]:
    with lan(2, interface) as network:
        yield network.hosts


def with_mount(*arguments: str) -> list[str]:
    """A prefix that gives the command a mount of its own."""
    return ["unshare", "--mount", "sh", "-c", f'mount {" ".join(arguments)} && exec "$@"', "sh"]
