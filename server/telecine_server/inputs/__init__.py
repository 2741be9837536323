"""Turns a request into a plan and a prompt, from its text and its files' metadata."""
