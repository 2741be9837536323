"""Plans the GPU's memory from a model's config, before any weights are fetched."""
