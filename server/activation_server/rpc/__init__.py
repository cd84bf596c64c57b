"""The gRPC service, and the session of each trainer. Start reading at `service.py`."""
