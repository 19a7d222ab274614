"""The HTTP server through which agents reach the policy, and the providers' APIs that it speaks."""
