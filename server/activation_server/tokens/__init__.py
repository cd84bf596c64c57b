"""Turns the `[[data]]` tables into a fixed, shuffled list of token sequences. Start reading at `corpus.py`."""
