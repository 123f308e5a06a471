"""The archive on disk: writing, listing, reading and exporting records."""
