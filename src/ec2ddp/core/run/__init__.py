"""A run's data, and the decisions about it."""
