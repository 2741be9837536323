"""Files, folders and byte budgets, shared by the cache's tiers and the uploads."""
