"""What the client and the server share: the row layout, the wire, and the stored formats."""
