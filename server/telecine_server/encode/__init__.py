"""Turns planned images and videos into embeddings."""
