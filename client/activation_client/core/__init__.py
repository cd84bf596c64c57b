"""What the client and the server share: the row layout, the wire, host memory, and the stored formats."""
