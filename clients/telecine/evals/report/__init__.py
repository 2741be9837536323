"""A run as people read it: in a terminal, as a page, in Markdown and as CSV."""
