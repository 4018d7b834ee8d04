"""What a member contributes to a round, and how a committed update is applied."""
