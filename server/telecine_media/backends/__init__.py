"""The video decoders."""
