"""The server's interfaces. Only this package and `replicas` use protobuf and HTTP types."""
