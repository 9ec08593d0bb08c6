"""Starting, following and fetching runs, and getting a project's files to them."""
