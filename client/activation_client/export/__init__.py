"""Writes a trained dictionary in the format of another library. `exporting.py` is the way in."""
