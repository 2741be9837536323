"""Indexes videos and decodes chosen frames, in worker processes that can be killed."""
