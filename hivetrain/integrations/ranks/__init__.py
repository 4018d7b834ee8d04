"""One peer of all the ranks that another library has started, under DDP, FSDP or DeepSpeed.

The library computes and averages gradients as it always does. Rank 0 is the peer: it is given the ranks' mean gradient,
and sends them each step's weights. Every exchange is made by the ranks' main threads, so none can cross another.
"""
