"""Timed transcripts of what is said in a video."""
