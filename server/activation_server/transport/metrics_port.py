"""The HTTP port for Prometheus. It has the same token and TLS as the gRPC port."""

import http.server
import socket
import threading
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler

from activation_server.errors import InputError
from activation_server.transport.access import Access


def open_metrics_port(access: Access, port: int, registry: CollectorRegistry) -> int:
    """Serves from threads of its own until the process ends. Returns the port."""

    class Handler(MetricsHandler):
        timeout = 10

        def do_GET(self) -> None:
            if fault := access.token_fault(self.headers.get("Authorization", "")):
                self.send_response(401, fault)
                self.send_header("WWW-Authenticate", "Bearer")
                self.end_headers()
            else:
                super().do_GET()

    class Server(http.server.ThreadingHTTPServer):
        address_family = socket.getaddrinfo(access.host, port, type=socket.SOCK_STREAM)[0][0]

        def handle_error(self, *arguments: Any) -> None:
            """A scraper that hangs up, or that does not use TLS, is not worth a traceback."""

    Handler.registry = registry
    try:
        server = Server((access.host, port), Handler)
    except OSError as error:
        raise InputError(f"Cannot serve metrics on {access.address(port)}: {error.strerror}.") from error
    if tls := access.tls_context():  # Each handshake is left to its request's thread.
        server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    threading.Thread(target=server.serve_forever, name="metrics", daemon=True).start()
    return server.server_port
