"""gRPC stubs generated from protos/, and what both ends of a call share."""
