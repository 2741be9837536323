"""ConTextual (Wadhawan et al., arXiv 2401.13311)."""
