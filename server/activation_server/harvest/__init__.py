"""Turns token sequences into scaled rows. The only stage that knows the models."""
