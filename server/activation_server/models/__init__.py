"""Finds, loads and runs one model as far as its hooks."""
