"""The visual-token cache."""
