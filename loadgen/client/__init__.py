"""The timed path: sending requests and reading their streams."""
