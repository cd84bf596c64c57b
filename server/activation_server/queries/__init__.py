"""Runs the models beside the stream: prompts and their cache, whole sequences and evaluations."""
