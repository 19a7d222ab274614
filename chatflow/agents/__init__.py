"""Trains agents of any framework, through an endpoint that they call as they would a hosted model."""
