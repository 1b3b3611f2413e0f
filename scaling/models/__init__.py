"""Plain models that know nothing of parallelism."""
