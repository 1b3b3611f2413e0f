"""Process group, placement and timers."""
