"""The catalogue, discovery and fabric settings."""
