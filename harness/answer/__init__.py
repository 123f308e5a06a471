"""Commands that answer from the model: predict, plan, check and fit."""
