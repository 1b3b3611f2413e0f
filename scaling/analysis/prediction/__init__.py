"""From what was measured at a small scale to what a larger one would give."""
