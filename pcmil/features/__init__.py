"""Tile encoders and the feature store."""
