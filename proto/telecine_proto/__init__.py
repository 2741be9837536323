"""The telecine.v1 messages (`pb`) and service stubs (`rpc`). `make proto` regenerates them."""

from telecine_proto.telecine.v1 import inference_pb2 as pb
from telecine_proto.telecine.v1 import inference_pb2_grpc as rpc

__version__ = "0.4.0"  # Of the whole project. It is here because both sides import this package.
REQUEST_ID_TRAILER = "x-request-id"

__all__ = ["REQUEST_ID_TRAILER", "__version__", "pb", "rpc"]
