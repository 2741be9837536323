"""What differs between models: frames, pixels, vision tower and prompt layout."""
