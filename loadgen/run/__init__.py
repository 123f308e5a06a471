"""Running a schedule on one or many workers, and searching for the highest rate."""
