"""What `predict` draws, from plain arrays. docs/maps.md describes it."""
