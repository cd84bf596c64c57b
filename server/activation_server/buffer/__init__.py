"""Shuffles rows into the stream, which can be read from any position."""
