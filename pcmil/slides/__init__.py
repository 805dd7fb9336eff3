"""Open slides, find their tissue and read their tiles."""
