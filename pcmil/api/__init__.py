"""The public functions. Each imports what it needs, since torch and Ray take seconds to load."""
