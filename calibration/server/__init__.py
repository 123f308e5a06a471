"""Calibrating a server: probes, their fit, forecasts and the causes of gaps."""
