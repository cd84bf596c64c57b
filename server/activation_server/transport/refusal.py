"""How a call is ended with a status."""

from typing import Any

import grpc


class Refusal(Exception):
    """Ends a call with a gRPC status code, and a message for the trainer."""

    def __init__(self, message: str, code: grpc.StatusCode = grpc.StatusCode.INVALID_ARGUMENT) -> None:
        super().__init__(message)
        self.code = code


def refusing(code: grpc.StatusCode, message: str) -> grpc.RpcMethodHandler:
    """A handler that refuses a call of any shape."""

    async def refuse(requests: object, context: Any) -> None:
        await context.abort(code, message)

    return grpc.stream_stream_rpc_method_handler(refuse)
