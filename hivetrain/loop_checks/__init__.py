"""What a user's own loop does around `step()`: a run obeys it, or refuses it by name."""
