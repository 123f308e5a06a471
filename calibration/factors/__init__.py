"""The model's factors: the built-in ones, and choosing among them."""
