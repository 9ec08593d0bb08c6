"""The process that serves one command on a host, and the operations that it offers."""
