"""Shares the stream among trainers. The only stage that knows gRPC."""
