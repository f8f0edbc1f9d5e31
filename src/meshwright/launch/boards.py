"""The places where a job's launchers post their notices: an address, or the run's folder or store.

A board is a function from this node's notice to the notices of all. They are JSON, and nothing is unpickled.
"""

import contextlib
import http.client
import http.server
import json
import re
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from meshwright.errors import InputError
from meshwright.launch.group import LOOPBACK
from meshwright.runtime.disk import write_atomically
from meshwright.runtime.urls import Location, Url

Board = Callable[[dict[str, Any]], list[Any]]
CALL_SEC, DEFAULT_PORT = 5, 29400
MAX_NOTICE_BYTES = 1 << 22
_FORGET_SEC = 30 * 86400


def parse_endpoint(endpoint: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:]+)\]|([\w.-]+))(?::([0-9]{1,5}))?", endpoint.strip())
    if not match or not 0 < (port := int(match[3] or DEFAULT_PORT)) < 1 << 16:
        raise InputError(f"--rdzv-endpoint {endpoint!r} must have the form HOST:PORT.")
    host = match[1] or match[2]
    return LOOPBACK if host == "localhost" else host, port


def own_address(endpoint: tuple[str, int] | None, interface: str | None) -> str:
    """The address at which the other nodes can reach this one."""
    for entry in psutil.net_if_addrs().get((interface or "").split(",")[0], ()):
        if entry.family == socket.AF_INET:
            return entry.address
    if endpoint is not None and endpoint[0] == LOOPBACK:
        return LOOPBACK
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        if endpoint is not None:
            probe.connect(endpoint)  # It sends nothing, and only chooses the route.
            return endpoint[0] if (mine := probe.getsockname()[0]).startswith("127.") else mine
    return socket.getfqdn()


def at_endpoint(host: str, port: int) -> Board:
    def exchange(notice: dict[str, Any]) -> list[Any]:
        with contextlib.closing(http.client.HTTPConnection(host, port, CALL_SEC)) as connection:
            connection.request("POST", "/", json.dumps(notice).encode())
            return json.load(connection.getresponse())

    return exchange


@contextlib.contextmanager
def serving(host: str, port: int, is_host: bool | None) -> Iterator[None]:
    """Serve the endpoint, if it is on this machine and no other launcher does."""
    notices: dict[str, Any] = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        timeout = CALL_SEC

        def do_POST(self) -> None:
            notice = json.loads(self.rfile.read(min(int(self.headers["Content-Length"]), MAX_NOTICE_BYTES)))
            notices[notice["id"]] = notice
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(list(notices.values())).encode())

        def log_message(self, *_: Any) -> None:
            pass

    class Server(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = daemon_threads = True
        request_queue_size = 1024

        def handle_error(self, *_: Any) -> None:
            pass

    server = None
    with contextlib.suppress(OSError):
        if is_host is None:
            socket.create_server((host, 0), family=Server.address_family).close()
        if is_host is not False:  # A host's name may stand for a loopback address on the host itself.
            server = Server((host if host == LOOPBACK else "", port), Handler)
    if server is None:
        yield
        return
    with server:
        threading.Thread(target=server.serve_forever, args=(0.05,), name="endpoint", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


def in_home(home: Location) -> Board:
    """A file or an object for each node, so that the job survives the loss of any."""
    if isinstance(home, Url):
        return _in_store(replace(home, patience=0) / ".nodes")
    folder = home / ".nodes"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in folder.glob("*.json"):
            with contextlib.suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime > _FORGET_SEC:
                    path.unlink()
    except OSError as error:
        raise InputError(f"Cannot use run.dir={str(home)!r}: {error.strerror}.") from None

    def exchange(notice: dict[str, Any]) -> list[Any]:
        write_atomically(folder / f"{notice['id']}.json", json.dumps(notice).encode())
        return _parsed(folder.glob("*.json"))

    return exchange


def _in_store(folder: Url) -> Board:
    known: dict[str, tuple[Any, list[Any]]] = {}

    def exchange(notice: dict[str, Any]) -> list[Any]:
        (folder / f"{notice['id']}.json").write_bytes(json.dumps(notice).encode())
        listed = {name: info for name, info in folder.files().items() if name.endswith(".json")}
        for name, info in listed.items():  # The notices of earlier jobs are read only once.
            if name not in known or known[name][0] != info:
                known[name] = info, _parsed([folder / name])
        return [found for name in listed for found in known[name][1]]

    return exchange


def _parsed(files: Iterator[Path] | list[Url]) -> list[Any]:
    notices = []
    for file in files:
        with contextlib.suppress(FileNotFoundError, ValueError):
            notices.append(json.loads(file.read_bytes()))
    return notices
