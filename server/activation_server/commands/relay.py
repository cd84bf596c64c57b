"""`activation-server relay`"""

import argparse
import os
import socket
from functools import partial

from activation_client.stream.endpoint import Endpoint
from activation_server import startup
from activation_server.commands.serve import access_from
from activation_server.commands.settings import given_keys
from activation_server.config import RelayConfig
from activation_server.config.loading import validate_as
from activation_server.errors import InputError
from activation_server.relay.service import WORDING, Relay
from activation_server.relay.upstream import Upstream
from activation_server.rpc.server import serve
from activation_server.transport.access import Access

_THIS_HOST = {"localhost", "127.0.0.1"}


def run(arguments: argparse.Namespace) -> None:
    access = access_from(arguments)
    config = validate_as(RelayConfig, given_keys(arguments))
    endpoint = Endpoint(
        arguments.upstream, os.environ.get("ACTIVATION_UPSTREAM_TOKEN"), arguments.upstream_tls, WORDING
    )
    _check_address(endpoint.address, access)
    upstream = Upstream(endpoint, f"relay {socket.gethostname()}:{os.getpid()}")
    serve(Relay(upstream, partial(startup.open_relay, upstream, config)), access)


def _check_address(upstream: str, access: Access) -> None:
    """The relay would wait for ever for either of these."""
    host, _, port = upstream.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise InputError(f"The upstream's address must be HOST:PORT, not {upstream!r}.")
    own_hosts = {access.host} | (_THIS_HOST if access.host in {*_THIS_HOST, "0.0.0.0", "::"} else set())
    if int(port) == access.port and host.strip("[]") in own_hosts:
        raise InputError(f"{upstream} is the relay's own address. Name the server's host, or choose another --port.")
