"""The telecine server. Decode workers import this package, so it imports nothing itself."""
