"""Turns the engine's tokens into a result."""
