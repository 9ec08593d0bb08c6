"""Where runs outlast their nodes: a folder on some host, or a bucket."""
