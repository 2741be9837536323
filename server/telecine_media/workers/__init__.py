"""Worker processes, which decode and can be killed, and the pool that runs jobs on them."""
