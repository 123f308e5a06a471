"""Commands that measure: calibrating a device or a server, and load tests."""
