"""The processes that run on hosts, with Python 3.8 and the standard library."""
