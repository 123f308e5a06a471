"""The record format, and the samples that measured and simulated runs share."""
