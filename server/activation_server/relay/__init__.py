"""A stream that is another server's. Start reading at `stream.py`."""
