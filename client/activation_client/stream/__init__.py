"""Brings batches from a server to the trainer. Start reading at `prefetch.py`."""
