"""Meshes, rendezvous and links between ranks, and the sharding of a model over them."""
