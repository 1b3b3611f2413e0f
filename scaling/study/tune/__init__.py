"""The search for the fastest training settings."""
