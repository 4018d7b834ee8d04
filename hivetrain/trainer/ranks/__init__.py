"""One peer of many ranks, under torchrun. Rank 0 is the peer, and tells the others what to compute."""
