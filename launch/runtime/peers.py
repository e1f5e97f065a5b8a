"""Hosts without a scheduler watch one another, so that when one dies the others stop and can name it.

Each host keeps one connection to the head, and both ends send a line every second.
"""

from __future__ import annotations

import contextlib
import socket
import threading
import time

from .retry import retry

SILENCE = 20  # seconds after which a host counts as dead
ARRIVAL = 600  # seconds for a host to appear; it may be pulling an image


class Peers:
    def __init__(self, hosts: list[str], rank: int, head: str, port: int) -> None:
        self.hosts = hosts
        self.rank = rank
        self.head = (head, port)
        self.fault = ""  # why the job must end
        self.links: list[socket.socket] = []
        self.met = threading.Event()
        threading.Thread(target=self.connect if rank else self.accept, daemon=True).start()

    def accept(self) -> None:
        missing = set(self.hosts[1:])
        with contextlib.suppress(OSError), socket.create_server(self.head) as server:
            server.settimeout(ARRIVAL)
            while missing:
                link = server.accept()[0]
                link.settimeout(SILENCE)
                name = link.makefile("rb", buffering=0).readline(300).decode(errors="replace").strip()
                if name in missing:
                    missing.remove(name)
                    self.keep(link, name)
        if missing:
            self.fault = f"host {', '.join(sorted(missing))} did not join"
        self.met.set()

    def connect(self) -> None:
        def call_head() -> None:
            link = socket.create_connection(self.head, SILENCE)
            link.sendall(f"{self.hosts[self.rank]}\n".encode())
            self.keep(link, self.hosts[0])

        try:
            retry(call_head, OSError, ARRIVAL, pause=0.3)
        except OSError:
            self.fault = f"host {self.hosts[0]} did not join"
        self.met.set()

    def keep(self, link: socket.socket, name: str) -> None:
        self.links.append(link)
        threading.Thread(target=self.listen, args=(link, name), daemon=True).start()
        threading.Thread(target=self.beat, args=(link,), daemon=True).start()

    def beat(self, link: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                link.sendall(b"\n")
                time.sleep(1)

    def listen(self, link: socket.socket, name: str) -> None:
        """An empty line is a heartbeat. Any other is the host's last word: "done", or why the job must end."""
        last_word = f"host {name} died or stopped responding"
        with contextlib.suppress(OSError):
            for line in link.makefile(errors="replace"):
                if line.strip():
                    last_word = line.strip()
                    break
        if last_word != "done" and not self.fault:
            self.fault = last_word

    def leave(self, failed: bool) -> None:
        if self.fault:
            word = self.fault
        elif failed:
            word = f"the job failed on host {self.hosts[self.rank]}"
        else:
            word = "done"
        for link in self.links:
            with contextlib.suppress(OSError):
                link.sendall(f"{word}\n".encode())
        time.sleep(0.2)  # closing with unread heartbeats resets the connection, which could overtake the word
