"""Presents environments and tool servers that were written for other systems as a `cf.Env`."""
