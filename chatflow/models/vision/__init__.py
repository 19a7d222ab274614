"""Images in a model: its vision tower, and how the features enter a packed pass."""
