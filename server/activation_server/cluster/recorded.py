"""Shards that a recorder starts for itself. It reads them as a relay would, through a front on loopback."""

import contextlib
import secrets
import time

import grpc

from activation_client.stream.endpoint import Endpoint, Wording
from activation_client.v1 import activations_pb2 as pb
from activation_server.cluster.front import Front
from activation_server.cluster.options import ClusterOptions
from activation_server.cluster.supervisor import POLL_SECONDS, Supervisor
from activation_server.config import Config
from activation_server.relay.upstream import Upstream
from activation_server.rpc.server import serve_beside
from activation_server.stream.interface import Report
from activation_server.stream.rows import Position, check_not_reshuffled
from activation_server.transport.access import Access

_STATUS_SECONDS = 3.0


class RecordedShards(Upstream):
    """A recorder's upstream. Unlike a relay's, it is a live harvest, and when it fails so does the recorder."""

    def __init__(self, supervisor: Supervisor, access: Access) -> None:
        address = access.address(serve_beside(Front(supervisor), access))
        super().__init__(Endpoint(address, access.token or "", False, Wording("the shards")), "recorder")
        self._supervisor = supervisor
        self._dropped: dict[str, int] = {}

    def epoch_rows(self) -> int:
        return self._supervisor.epoch_rows()

    def check_alive(self) -> None:
        self._supervisor.check()

    def check_start(self, start: Position) -> None:
        check_not_reshuffled(start)

    def dropped(self) -> dict[str, int]:
        with contextlib.suppress(grpc.RpcError):
            status = self.endpoint.call_once("GetStatus", pb.GetStatusRequest(), pb.GetStatusResponse, _STATUS_SECONDS)
            self._dropped = dict(status.dropped)
        return self._dropped


def start_for_recorder(
    options: ClusterOptions, resources: contextlib.ExitStack, config: Config, report: Report
) -> RecordedShards:
    access = Access(port=0, token=secrets.token_hex(), is_private=True)
    supervisor = resources.enter_context(contextlib.closing(Supervisor(config, options, access)))
    shards = RecordedShards(supervisor, access)
    while waiting := supervisor.waiting():
        supervisor.check()
        report(waiting.reason)
        time.sleep(POLL_SECONDS)
    return shards
