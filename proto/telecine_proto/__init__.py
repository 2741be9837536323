"""The telecine.v1 messages (`pb`) and service stubs (`rpc`). `make proto` regenerates them."""

from telecine_proto.telecine.v1 import inference_pb2 as pb
from telecine_proto.telecine.v1 import inference_pb2_grpc as rpc

__all__ = ["pb", "rpc"]
