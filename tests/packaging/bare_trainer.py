"""A trainer for an environment with no extras: `bare_trainer.py ADDRESS shared|chunks` prints what it read, as JSON."""

import hashlib
import json
import sys

import grpc
import torch

from activation_client import BufferClient
from activation_client.v1 import activations_pb2 as pb
from activation_client.v1.activations_pb2_grpc import ActivationServiceStub


def read(address, shared_memory):
    # In bfloat16 a batch is 5 MB, which is several chunks and past gRPC's default limit for one message.
    options = {"batch_size": 40_000, "device": "cpu", "timeout": 60}
    with BufferClient(address, shared_memory=shared_memory, **options) as client:
        batch = client.next_batch()
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            status = ActivationServiceStub(channel).GetStatus(pb.GetStatusRequest(), timeout=60)
        columns = filter(torch.is_tensor, vars(batch).values())
        return {
            "shape": list(batch.acts.shape),
            "digests": [hashlib.sha256(column.numpy().tobytes()).hexdigest() for column in columns],
            "factors": client.normalisation_factor.tolist(),
            "state": client.state_dict(),
            "shared_memory": any(trainer.shared_memory for trainer in status.trainers),
        }


if __name__ == "__main__":
    print(json.dumps(read(sys.argv[1], sys.argv[2] == "shared")))
