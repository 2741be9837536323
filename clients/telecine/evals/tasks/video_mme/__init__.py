"""Video-MME (Fu et al., arXiv 2405.21075)."""
