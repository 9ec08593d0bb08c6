"""Compares fetched runs, in a table and on a page."""
