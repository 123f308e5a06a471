"""What a server reports about itself: the handshake, its settings and its metrics."""
