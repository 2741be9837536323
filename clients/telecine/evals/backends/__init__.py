"""What answers a benchmark: telecine servers, or an OpenAI-compatible endpoint."""
