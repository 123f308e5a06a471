"""Fitting the rows of a table of measurements."""
