"""A whole client that uses only the generated stubs, for writers of clients in other languages.

It reads three batches from a server that has no shards. activations.proto says how to resume and how to follow shards.
"""

import sys

import grpc
import numpy as np

from activation_client.v1 import activations_pb2 as pb
from activation_client.v1.activations_pb2_grpc import ActivationServiceStub


def read_batches(channel: grpc.Channel, count: int) -> list[np.ndarray]:
    """The stream's first batches, each as float32 `[rows, sites, d_model]`."""
    requests = [
        pb.StreamRequest(subscribe=pb.Subscribe(name="example", start=pb.Position())),
        pb.StreamRequest(credit=pb.Credit(batches=count)),
    ]
    batches = []
    for response in ActivationServiceStub(channel).Stream(iter(requests)):
        match response.WhichOneof("kind"):
            case "started":
                info = response.started.info
            case "header":
                header, payload = response.header, bytearray()
            case "chunk":
                payload += response.chunk
                if len(payload) == header.payload_bytes:
                    bits = np.frombuffer(payload, "<u2").astype("<u4") << 16  # bfloat16 is float32's upper half.
                    batches.append(bits.view("<f4").reshape(header.rows, -1, info.d_model))
    return batches


if __name__ == "__main__":
    with grpc.insecure_channel(sys.argv[1] if len(sys.argv) > 1 else "localhost:50051") as channel:
        for batch in read_batches(channel, 3):
            print(batch.shape)
