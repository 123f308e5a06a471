"""From samples to a run's summary and its warnings."""
