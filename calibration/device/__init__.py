"""Calibrating a device: kernel cases, their fit, whole passes and health."""
