"""What a server is and tells: the handshake, its settings and its metrics."""
