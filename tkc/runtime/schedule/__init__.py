"""What a schedule is, what its cost depends on, and how it is applied."""
