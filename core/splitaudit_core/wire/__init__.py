"""The gRPC contract: generated stubs, the tensor codec and channel options."""
