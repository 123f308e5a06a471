"""The performance model, from one step's time to a server under load."""
