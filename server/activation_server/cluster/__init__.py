"""Several shards behind one address. Ray places them and restarts them, and is imported only here."""
