"""Results as Prometheus metrics: what they are (`gauges`), and where they go (`delivery`)."""
