"""Cohort tables, splits and annotations."""
