"""What is sent and when: lengths, prompts, schedules and traces."""
