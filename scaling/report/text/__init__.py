"""Each kind of record in words and tables. Nothing here loads matplotlib."""
