"""A member's end of the control stream: it reports to the leader, and acts on the leader's messages."""
