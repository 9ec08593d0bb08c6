"""Reads the metrics files that a job writes, for the live view, the report and TensorBoard alike."""
