"""The packed forward pass: rows end to end without padding, and each common prefix once."""
