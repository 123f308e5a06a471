"""From the model to decisions: planning, advice, claims and training."""
