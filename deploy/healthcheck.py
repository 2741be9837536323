"""Exits with 0 if the server at the given address, or the default one, is serving."""

import sys

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

address = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051"
with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
    try:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 5)
    except grpc.RpcError as error:
        sys.exit(error.details())
sys.exit(reply.status != health_pb2.HealthCheckResponse.SERVING)
