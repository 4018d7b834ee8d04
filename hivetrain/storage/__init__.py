"""What a peer keeps on disk about a run: the commit log, the manifest and other peers' addresses."""
