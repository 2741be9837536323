"""How the clients reach servers over gRPC."""
