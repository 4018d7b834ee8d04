"""The leader's end of the control stream: it admits members, opens rounds and signs commits."""
