"""`chatflow verify`: runs two short steps as configured, and compares every node with a plain reference."""
