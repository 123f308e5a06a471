"""The files and numbers that users supply."""
