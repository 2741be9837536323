"""Runs telecine and its peers side by side, and checks that they did the same work."""
