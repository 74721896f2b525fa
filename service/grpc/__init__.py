"""The Open Inference Protocol over gRPC. Only a server with `--grpc-port` imports this."""
