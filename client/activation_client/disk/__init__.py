"""Reads recordings and prompt caches, with no server."""
