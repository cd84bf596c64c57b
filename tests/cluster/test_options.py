"""Flags, addresses and resources, before Ray is asked for anything."""

import sys

import pytest

from activation_server.cluster.options import ClusterOptions
from activation_server.cluster.placement import gpus_per_shard, prepare_for_ray
from activation_server.config.loading import validate
from activation_server.errors import InputError
from activation_server.transport.access import Access


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--ray-address", "auto"], "--ray-address goes with --shards 2 or more"),
        (["--shards", 0], "shards"),
        (["--shards", 257], "256"),
        (["--shards", 2, "--ray-address", "ray://127.0.0.1:9"], "on one of the cluster's nodes"),
        (["--shards", 2, "--advertise", "{node}:{port}"], "may use {ip}"),
        (["--shards", 2, "--advertise", "localhost"], "HOST:PORT"),
        (["--shards", 2, "--shard-port", 65535], "no room for 2 ports"),
    ],
)
def test_a_wrong_flag_is_refused_with_the_cause(serve, flags, words):
    server = serve(*flags)

    assert server.wait() != 0 and words in server.stderr and "Traceback" not in server.stderr


def test_without_ray_more_shards_name_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)

    with pytest.raises(InputError, match=r"needs the \[ray\] extra"):
        prepare_for_ray(ClusterOptions(), 2)


@pytest.mark.parametrize(
    ("changes", "cluster_has_gpus", "gpus"),
    [
        ({}, True, 1),
        ({}, False, 0),
        ({"device": "cpu"}, True, 0),
        ({"device": "cuda"}, False, 1),
        ({"device": "cpu", "buffer_device": "cuda"}, True, 1),
        ({"models": ["a", {"name": "b", "device": "cuda:1"}]}, True, 2),
    ],
)
def test_a_shard_asks_for_the_gpus_that_its_config_names(changes, cluster_has_gpus, gpus):
    config = validate({"models": ["a", "b"], "hook_point": "h", "data": ["d"]} | changes)

    assert gpus_per_shard(config, cluster_has_gpus) == gpus


@pytest.mark.parametrize(
    ("advertise", "node", "is_with_front", "address"),
    [
        (None, "192.0.2.1", True, ":7001"),
        (None, "192.0.2.1", False, "192.0.2.1:7001"),
        (None, "2001:db8::1", False, "[2001:db8::1]:7001"),
        ("shard-{shard}.example.org:{port}", "192.0.2.1", True, "shard-1.example.org:7001"),
    ],
)
def test_the_advertised_address(advertise, node, is_with_front, address):
    assert ClusterOptions(advertise=advertise).address_of(1, 7001, node, is_with_front) == address


def test_a_shard_listens_no_more_widely_than_the_front():
    options = ClusterOptions(shard_port=7000)

    assert options.access_of(1, Access(metrics_port=9000), None) == Access(port=7001)
    assert options.access_of(1, Access("0.0.0.0"), "192.0.2.1").host == "0.0.0.0"
    assert options.access_of(1, Access("192.0.2.2"), "192.0.2.1").host == "192.0.2.1"
    assert options.access_of(1, Access(token="own", is_private=True), "192.0.2.1").host == "192.0.2.1"
    assert options.access_of(1, Access("0.0.0.0", published_on="127.0.0.1"), "192.0.2.1").published_on is None
    with pytest.raises(InputError, match="keeps the service to one machine"):
        options.access_of(1, Access(), "192.0.2.1")
