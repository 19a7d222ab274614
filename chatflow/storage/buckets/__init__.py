"""The few requests that chatflow makes of each kind of object store. Each module imports its maker's client."""
