"""Asks Linux which user owns the other end of a loopback connection."""

import socket
import struct
import sys
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from typing import NamedTuple

# From linux/netlink.h, sock_diag.h and inet_diag.h.
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_NO_COOKIE = _ALL_STATES = 0xFFFFFFFF
_HEADER = struct.Struct("=IHHII")  # nlmsghdr: length, type, flags, sequence, sender.
_REPLY = struct.Struct("=xB62xII")  # Of inet_diag_msg: state, user, inode.
_TCP_ESTABLISHED = 1


class Endpoint(NamedTuple):
    ip: IPv4Address | IPv6Address
    port: int

    @classmethod
    def of(cls, host: str | bytes, port: int) -> "Endpoint":
        """An IPv4 address that is written as IPv6 becomes plain IPv4."""
        ip = ip_address(host)
        return cls(getattr(ip, "ipv4_mapped", None) or ip, port)


class Socket(NamedTuple):
    state: int
    uid: int
    inode: int


def socket_owner(client: Endpoint, server: Endpoint) -> int | None:
    """Returns the user whose socket at `client` is connected to `server`, if there is one."""
    if client.ip.version != server.ip.version:
        return None
    # Some sandboxes and small kernels lack sock_diag. Their tables take a thousand times as long.
    found = ask_sock_diag(client, server) or search_proc(client, server)
    # A socket that its process has closed lingers with no inode, and may then read as root's.
    if found and found.state == _TCP_ESTABLISHED and found.inode:
        return found.uid
    return None


def ask_sock_diag(client: Endpoint, server: Endpoint) -> Socket | None:
    family = socket.AF_INET if client.ip.version == 4 else socket.AF_INET6
    request = struct.pack("=BB2xI", family, socket.IPPROTO_TCP, _ALL_STATES)
    request += struct.pack(
        "!HH16s16s", client.port, server.port, client.ip.packed, server.ip.packed
    )
    request += struct.pack("=III", 0, _NO_COOKIE, _NO_COOKIE)
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(header + request)
            reply, (sender, _) = kernel.recvfrom(4096, socket.MSG_DONTWAIT)
    except OSError:
        return None
    if sender != 0 or _HEADER.unpack_from(reply)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    return Socket(*_REPLY.unpack_from(reply, _HEADER.size))


def search_proc(client: Endpoint, server: Endpoint) -> Socket | None:
    for table in Path("/proc/net/tcp6"), Path("/proc/net/tcp"):
        for line in table.read_text().splitlines()[1:] if table.exists() else ():
            _, local, remote, state, _, _, _, uid, _, inode, *_ = line.split()
            has_port = local.endswith(f":{client.port:04X}")
            if has_port and (_parse(local), _parse(remote)) == (client, server):
                return Socket(int(state, 16), int(uid), int(inode))
    return None


def _parse(text: str) -> Endpoint:
    """The tables write an address as 32-bit words, each in this host's byte order."""
    digits, _, port = text.partition(":")
    words = (int(digits[start : start + 8], 16) for start in range(0, len(digits), 8))
    return Endpoint.of(b"".join(word.to_bytes(4, sys.byteorder) for word in words), int(port, 16))
