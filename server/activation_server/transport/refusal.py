"""How a call is ended with a status."""

import grpc


class Refusal(Exception):
    """Ends a call with a gRPC status code, and a message for the trainer."""

    def __init__(self, message: str, code: grpc.StatusCode = grpc.StatusCode.INVALID_ARGUMENT) -> None:
        super().__init__(message)
        self.code = code
