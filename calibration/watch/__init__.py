"""Fitting a server from its metrics alone: windows of counters, their fit, and capacity for the traffic seen."""
