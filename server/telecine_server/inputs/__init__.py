"""Files that the server can read, named by the hash of their bytes."""
