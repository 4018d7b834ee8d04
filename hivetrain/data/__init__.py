"""What a run trains on: the organiser's files, their tokens or images, and who gets which of them."""
