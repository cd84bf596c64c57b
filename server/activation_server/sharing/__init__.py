"""Shares one stream among many trainers. It knows nothing of gRPC. Start reading at `schedule.py`."""
