"""Everything that calls PyAV."""
