"""The videos and images that every system is given."""
