"""Language-model engines: token ids and visual tokens in, token ids out."""
