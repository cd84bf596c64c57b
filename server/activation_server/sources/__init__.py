"""Turns one `[[data]]` table into documents in a seeded order. Start reading at `find.py`."""
