"""What any peer does, with or without a replica: finding a run, getting in, and serving files."""
