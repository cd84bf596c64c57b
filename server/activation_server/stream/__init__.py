"""What a stream is, and the live one, which takes tokens through the harvest and the buffer."""
