"""A TCP proxy on loopback, which counts what a server sends and can slow, cut or silence the link."""

import contextlib
import socket
import threading
import time


class Proxy:
    def __init__(self, server_port, bytes_per_second=None):
        self.bytes_down = 0
        self.flowing = threading.Event()
        """While it is clear nothing passes and nothing is closed, as when a cable is pulled."""
        self.flowing.set()
        self.cut_at = None
        """Once `bytes_down` passes this, the connection is reset."""
        self.stall_at = None
        """Once `bytes_down` passes this, that connection carries nothing more down, and stays open."""
        self._server_port = server_port
        self._bytes_per_second = bytes_per_second
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self._left_open = []
        self._own_flows = []
        self.port = self._listener.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.flowing.set()
        close_all(self._sockets)

    def cut_unnoticed(self):
        """Ends the trainers' connections, and leaves the server's ends of them open. Returns those."""
        trainers, self._left_open = self._sockets[1::2], self._sockets[2::2]
        close_all(trainers)
        return self._left_open

    def silence_latest(self):
        """Nothing passes on the latest connection until the event that this returns is set."""
        self._own_flows[-1].clear()
        return self._own_flows[-1]

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                trainer = self._listener.accept()[0]
                try:
                    server = socket.create_connection(("127.0.0.1", self._server_port))
                except ConnectionError:  # The server is restarting.
                    trainer.close()
                    continue
                self._sockets += [trainer, server]
                for end in (trainer, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._own_flows.append(own_flow := threading.Event())
                own_flow.set()
                for arguments in ((trainer, server, False, own_flow), (server, trainer, True, own_flow)):
                    threading.Thread(target=self._carry, args=arguments, daemon=True).start()

    def _carry(self, source, sink, is_down, own_flow):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self.flowing.wait()
                own_flow.wait()
                if is_down:
                    self.bytes_down += len(data)
                    if self.cut_at is not None and self.bytes_down > self.cut_at:
                        self.cut_at = None
                        break
                    if self.stall_at is not None and self.bytes_down > self.stall_at:
                        self.stall_at = None
                        return
                    if self._bytes_per_second:
                        time.sleep(len(data) / self._bytes_per_second)
                sink.sendall(data)
        close_all([end for end in (source, sink) if end not in self._left_open])


def close_all(sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
        each.close()
