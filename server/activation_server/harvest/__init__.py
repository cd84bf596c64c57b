"""Turns token sequences into scaled rows."""
