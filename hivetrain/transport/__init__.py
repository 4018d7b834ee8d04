"""How bytes reach other peers: framed streams, the event loop that they run on, libp2p and object stores."""
