"""`activation-server serve`"""

import argparse
import contextlib
from collections.abc import Callable
from functools import partial

from activation_client.stream.endpoint import read_token
from activation_server import startup
from activation_server.cluster.front import Front
from activation_server.cluster.options import ClusterOptions, cluster_options
from activation_server.cluster.placement import prepare_for_ray
from activation_server.cluster.recorded import start_for_recorder
from activation_server.cluster.supervisor import Supervisor
from activation_server.commands.settings import config_from, flag, given_keys
from activation_server.config import Config, ReplayConfig
from activation_server.config.loading import validate_as
from activation_server.errors import InputError
from activation_server.recording.destination import Destination
from activation_server.rpc.methods import Service
from activation_server.rpc.server import serve
from activation_server.rpc.service import Served, StreamService
from activation_server.stream.interface import Report
from activation_server.transport.access import Access


def run(arguments: argparse.Namespace) -> None:
    if arguments.max_file_bytes and arguments.record is None:
        raise InputError("--max-file-bytes goes with --record.")
    access = access_from(arguments)
    with contextlib.ExitStack() as resources:
        serve(_service(arguments, access, resources), access)


def serve_on_loopback(config: Config, port: int, on_ready: Callable[[int], object]) -> None:
    """What `activation_server.start` runs."""
    access, options = Access(port=port, token=read_token()), ClusterOptions()
    prepare_for_ray(options, config.shards)
    with contextlib.ExitStack() as resources:
        serve(_live_service(config, options, access, resources), access, on_ready)


def access_from(arguments: argparse.Namespace) -> Access:
    return Access(
        arguments.host,
        arguments.port,
        arguments.metrics_port,
        arguments.tls_cert,
        arguments.tls_key,
        read_token(),
        data_port=arguments.data_port,
        allows_no_token=arguments.no_token,
        published_on=arguments.published_on,
    )


def _service(arguments: argparse.Namespace, access: Access, resources: contextlib.ExitStack) -> Service:
    if arguments.replay is not None:
        return StreamService(partial(startup.open_replay, arguments.replay, _replay_config(arguments)))
    config = config_from(arguments)
    options = cluster_options(arguments, config.shards)
    prepare_for_ray(options, config.shards)
    if arguments.record is not None:
        return StreamService(partial(_open_recorded, arguments, config, options, resources))
    return _live_service(config, options, access, resources)


def _live_service(config: Config, options: ClusterOptions, access: Access, resources: contextlib.ExitStack) -> Service:
    if config.shards > 1:
        return Front(resources.enter_context(contextlib.closing(Supervisor(config, options, access))))
    return StreamService(partial(startup.open_live, config))


def _open_recorded(
    arguments: argparse.Namespace,
    config: Config,
    options: ClusterOptions,
    resources: contextlib.ExitStack,
    report: Report,
) -> Served:
    destination = resources.enter_context(contextlib.closing(Destination(arguments.record)))
    found = destination.claim()
    if found and found.train and config.epochs != "forever" and found.train[-1].end[0] >= config.epochs:
        raise InputError(f"{destination.url!r} goes past epochs = {config.epochs}. Raise epochs, or use --replay.")
    start_shards = partial(start_for_recorder, options, resources)
    return startup.open_recorder(config, report, destination, found, arguments.max_file_bytes, start_shards).served()


def _replay_config(arguments: argparse.Namespace) -> ReplayConfig:
    keys = given_keys(arguments)
    refused = ["config file"] * bool(arguments.config) + [
        flag(key) for key in keys if key not in ReplayConfig.model_fields
    ]
    refused += [flag(key) for key in vars(ClusterOptions()) if getattr(arguments, key) is not None]
    if refused:
        raise InputError(
            f"--replay takes no {refused[0]}, because the recording decides the rows. "
            f"Of the config's keys it takes only {', '.join(map(flag, ReplayConfig.model_fields))}."
        )
    return validate_as(ReplayConfig, keys)
