"""Keeps single prompts' activations on disk. The layout's reading code is in the client package."""
