"""What does not fit the server's memory is declined as it arrives."""

import queue

import grpc
import pytest

from activation_client import ActivationError
from activation_client.core.wire import HAS_RINGS
from activation_client.v1 import activations_pb2 as pb
from activation_client.v1.activations_pb2_grpc import ActivationServiceStub
from tests.numbered import numbers
from tests.rpc.calls import channel_to, trainer
from tests.servers import eventually
from tests.streams import batches


@pytest.mark.skipif(not HAS_RINGS, reason="needs shared memory")
def test_a_ring_that_does_not_fit_falls_back_and_a_trainer_that_does_not_fit_is_refused(numbered, connect):
    batch_bytes = 8 * 2 * 4 * 2  # A trainer takes two of these, and its ring eight.
    address = numbered(spare_bytes=13 * batch_bytes).address
    first, second = connect(address, name="first"), connect(address, name="second", start="beginning")

    assert numbers(batches(first, 3)) == numbers(batches(second, 3)) == list(range(24))
    assert [trainer(address, name).shared_memory for name in ("first", "second")] == [True, False]
    with pytest.raises(ActivationError, match=r"batches would take .* of the server's memory"):
        connect(address).next()

    first.close()
    eventually(lambda: not trainer(address, "first"))
    third = connect(address, name="third")
    assert batches(third, 1) and trainer(address, "third").shared_memory


def test_an_upload_waits_while_another_has_the_room_and_is_refused_if_there_is_never_any(numbered):
    with channel_to(numbered(spare_bytes=3000).ready().address) as channel:

        def upload(size):
            """The first response, or why there is none."""
            try:
                return next(evaluate(iter([pb.EvaluateRequest(upload=bytes(size))]))).waiting.reason
            except grpc.RpcError as error:
                return error.details()

        evaluate, parts = ActivationServiceStub(channel).Evaluate, queue.SimpleQueue()
        assert "has no models" in upload(1000)  # So it was admitted.
        assert "memory has room for. Lower batch_size" in upload(1600)

        parts.put(pb.EvaluateRequest(upload=bytes(1000)))
        unfinished = evaluate(iter(parts.get, None))
        eventually(lambda: "other queries have taken" in upload(1000))
        unfinished.cancel()
        parts.put(None)
        eventually(lambda: "has no models" in upload(1000))
