"""Typed calls to a host, and the transfer of files."""
