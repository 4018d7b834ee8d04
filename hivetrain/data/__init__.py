"""The text that a run trains on, its tokens, and who gets which of them."""
