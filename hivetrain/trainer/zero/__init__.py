"""A peer under DeepSpeed. ZeRO computes and partitions the gradients, and `shards` steps on them as under FSDP."""
