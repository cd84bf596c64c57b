"""What both ends must agree on beyond the proto: method names, transport settings and the framing of chunks.

A chunk is a valid `StreamResponse`, but both ends frame it by hand, because protobuf would copy it twice more.
"""

import os
import sys

PROTOCOL = 2
"""Client and server must have the same. It is in the proto's package, and so in the name of every call."""
SERVICE = f"activation_client.v{PROTOCOL}.ActivationService"

HAS_RINGS = sys.platform == "linux"
HAS_DIRECT = os.name == "posix"  # On Windows a socket cannot be used again after a read has timed out.

# As large as fits gRPC's default limit with its frame, because each message waits for a busy trainer's GIL.
MAX_CHUNK_BYTES = (4 << 20) - 8

MAX_REQUEST_BYTES = 1 << 20
UPLOAD_CHUNK_BYTES = MAX_REQUEST_BYTES - 8

_CHUNK_TAG = 0x0A  # Field 1, length-delimited.

# Without the ping timeout, keepalive takes a further minute to give up on a frozen peer.
KEEPALIVE_OPTIONS = [
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]


def chunk_frame(payload_bytes: int) -> bytes:
    """What goes before a payload to make it a message: the tag, then the length as a varint."""
    frame = bytearray([_CHUNK_TAG])
    while payload_bytes >= 0x80:
        frame.append(payload_bytes & 0x7F | 0x80)
        payload_bytes >>= 7
    frame.append(payload_bytes)
    return bytes(frame)


def chunk_payload(message: bytes) -> memoryview | None:
    """The payload, not copied, or None if the message is of another kind."""
    if not message or message[0] != _CHUNK_TAG:
        return None
    last_of_length = 1
    while message[last_of_length] & 0x80:
        last_of_length += 1
    return memoryview(message)[last_of_length + 1 :]


def ring_address(socket_id: bytes) -> str:
    """An abstract Unix socket, which has no file to leave behind."""
    return f"\0activation-server/{socket_id.hex()}"
