"""Writes the stream to disk, and reads it back as a stream. The format's reading code is in the client package."""
