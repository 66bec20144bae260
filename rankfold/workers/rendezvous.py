"""Where the workers of a new group find each other."""

import os
import socket
from dataclasses import dataclass
from datetime import timedelta

import psutil
import torch.distributed as dist

# The coordinator watches for failures and ends the group, so a collective itself never gives up.
PATIENCE = timedelta(days=7)

_LOOPBACK = "127.0.0.1"
_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


def _interface(address: str) -> str | None:
    found = (name for name, own in psutil.net_if_addrs().items() if address in (a.address for a in own))
    return next(found, None)


@dataclass(frozen=True)
class FileRendezvous:
    """On one machine. A file needs no socket, and torch's TCP store would look up its peers' names."""

    path: str

    def open(self, size: int, own_address: str) -> dist.Store:
        os.environ |= dict.fromkeys(_INTERFACE_VARIABLES, _interface(_LOOPBACK) or "lo")
        return dist.FileStore(self.path, size)


@dataclass(frozen=True)
class TcpRendezvous:
    host: str
    port: int

    @classmethod
    def serve(cls, host: str) -> tuple["TcpRendezvous", dist.Store]:
        """It is served for as long as the store lives."""
        # Left to itself, the store would listen on every interface.
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        server = dist.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())
        return cls(host, port), server

    def open(self, size: int, own_address: str) -> dist.Store:
        """Unless the node says otherwise, the collectives use the interface that Ray uses."""
        if interface := _interface(own_address):
            for variable in _INTERFACE_VARIABLES:
                os.environ.setdefault(variable, interface)
        return dist.TCPStore(self.host, self.port, timeout=PATIENCE)


Rendezvous = FileRendezvous | TcpRendezvous
