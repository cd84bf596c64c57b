"""Speaks to a server through the stock stub, as a client in another language would."""

import contextlib
import queue

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from activation_client.v1 import activations_pb2 as pb
from activation_client.v1.activations_pb2_grpc import ActivationServiceStub

SERVING = health_pb2.HealthCheckResponse.SERVING


def channel_to(address):
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)])


def status(address):
    with channel_to(address) as channel:
        return ActivationServiceStub(channel).GetStatus(pb.GetStatusRequest(), timeout=60)


def trainer(address, name):
    """Its line of the status, or None."""
    return next((each for each in status(address).trainers if each.name == name), None)


def health(address, service=""):
    with channel_to(address) as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        return health_pb2_grpc.HealthStub(channel).Check(request, timeout=60).status


def subscribe(**fields):
    return pb.StreamRequest(subscribe=pb.Subscribe(**fields))


def credit(batches):
    return pb.StreamRequest(credit=pb.Credit(batches=batches))


@contextlib.contextmanager
def stream(channel, *requests):
    """Gives the responses and a way to send more. The trainer's side stays open. Bytes are sent as they are."""
    pending = queue.SimpleQueue()
    for request in requests:
        pending.put(request)
    method = channel.stream_stream(
        "/activation_client.v2.ActivationService/Stream",
        request_serializer=lambda request: request if isinstance(request, bytes) else request.SerializeToString(),
        response_deserializer=pb.StreamResponse.FromString,
    )
    responses = method(iter(pending.get, None), timeout=90)
    try:
        yield responses, pending.put
    finally:
        responses.cancel()
        pending.put(None)


def first(responses, kind):
    return next(getattr(response, kind) for response in responses if response.HasField(kind))
