"""Each system under test, started and driven as its users would."""
