"""The checks that refuse a config before any worker starts."""
