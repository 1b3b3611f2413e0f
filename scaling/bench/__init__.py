"""What gets timed."""
