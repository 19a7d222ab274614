"""The Ray executor and its actor groups. The only package that imports Ray."""
