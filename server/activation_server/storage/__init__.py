"""Reads and writes files, local and remote, through changes, crashes and outages."""
