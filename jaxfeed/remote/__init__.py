"""Workers that serve a plan over gRPC, and the plan that reads from them."""
