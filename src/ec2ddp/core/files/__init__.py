"""Lists, copies, writes and locks the files of one machine."""
