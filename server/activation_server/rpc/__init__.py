"""The server's end of the protocol. Start reading at `service.py`."""
