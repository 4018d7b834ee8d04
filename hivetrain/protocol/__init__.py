"""Messages, commits and the leader's, member's and reducer's decisions. No I/O, no clock, no torch."""
