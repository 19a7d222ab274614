"""Folders on disk or in an object store, and what a run keeps in them."""
