"""What the server knows of each model architecture."""
