"""Many replicas of the server, which Ray places and restarts."""
