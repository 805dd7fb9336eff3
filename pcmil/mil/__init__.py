"""Bags, α allocation, backbones, training and the model."""
