"""Serial, UDP and TCP transports to an autopilot, addressed by pymavlink's URLs.

pymavlink's `mavlink_connection` is not used: it executes a path that looks like a program, and prints in an endless
loop after a TCP peer disconnects.
"""

import re
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import serial

from edgecount.utils import InputError

_IO_TIMEOUT_S = 0.05
_CONNECT_TIMEOUT_S = 2
_DEFAULT_BAUD_RATE = 115_200
_MAX_UDP_PEERS = 4


class MavlinkPort(ABC):
    """Every method raises OSError once the port is unusable."""

    can_fail_silently = True  # a serial adapter or a TCP peer can disappear without an error
    _handle: Any  # a socket or a serial device

    @abstractmethod
    def read(self) -> bytes:
        """Return the available bytes, or none after a short timeout."""

    @abstractmethod
    def write(self, data: bytes) -> None: ...

    def close(self) -> None:
        self._handle.close()


def create_port_factory(url: str) -> Callable[[], MavlinkPort]:
    if network := re.fullmatch(r"(udp|udpin|udpout|tcp|tcpin):(?://)?([^:/\s]*):(\d{1,5})", url):
        scheme, host, port = network.groups()
        if 0 < int(port) < 65536:
            port_class = _TcpPort if scheme.startswith("tcp") else _UdpPort
            return partial(port_class, (host or "127.0.0.1", int(port)), is_server=scheme not in ("udpout", "tcp"))
    if device := re.fullmatch(r"(/.+?|COM\d+)(?:[,:](\d{4,7}))?", url):
        return partial(_SerialPort, device[1], int(device[2] or _DEFAULT_BAUD_RATE))
    raise InputError(f"--mavlink {url}: expected /dev/NAME,BAUD, a .tlog or {{udpin,udpout,tcp,tcpin}}:HOST:PORT")


class _SerialPort(MavlinkPort):
    def __init__(self, device: str, baud_rate: int) -> None:
        try:
            self._handle = serial.Serial(device, baud_rate, timeout=_IO_TIMEOUT_S, write_timeout=_IO_TIMEOUT_S)
        except ValueError as error:
            raise OSError(str(error)) from None

    def read(self) -> bytes:
        return bytes(self._handle.read(max(1, self._handle.in_waiting)))

    def write(self, data: bytes) -> None:
        with suppress(serial.SerialTimeoutException):  # the peer is not reading
            self._handle.write(data)


class _UdpPort(MavlinkPort):
    can_fail_silently = False

    def __init__(self, address: tuple[str, int], is_server: bool) -> None:
        self._handle = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._handle.settimeout(_IO_TIMEOUT_S)
        self._is_server = is_server
        try:
            self._peers: list[Any] = [] if is_server else [(socket.gethostbyname(address[0]), address[1])]
            self._handle.bind(address if is_server else ("", 0))
        except OSError:
            self._handle.close()
            raise

    def read(self) -> bytes:
        try:
            data, peer = self._handle.recvfrom(65536)
        except (TimeoutError, ConnectionError):
            return b""
        if self._is_server and peer not in self._peers:
            self._peers = [*self._peers[1 - _MAX_UDP_PEERS :], peer]
        return bytes(data) if self._is_server or peer[0] == self._peers[0][0] else b""

    def write(self, data: bytes) -> None:
        for peer in self._peers:
            self._handle.sendto(data, peer)


class _TcpPort(MavlinkPort):
    def __init__(self, address: tuple[str, int], is_server: bool) -> None:
        if is_server:
            with socket.create_server(address) as server:
                server.settimeout(_CONNECT_TIMEOUT_S)
                self._handle = server.accept()[0]
        else:
            self._handle = socket.create_connection(address, timeout=_CONNECT_TIMEOUT_S)
        self._handle.settimeout(_IO_TIMEOUT_S)
        self._handle.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def read(self) -> bytes:
        with suppress(TimeoutError):
            if data := self._handle.recv(65536):
                return bytes(data)
            raise ConnectionError("the other end closed the connection")
        return b""

    def write(self, data: bytes) -> None:
        self._handle.sendall(data)
