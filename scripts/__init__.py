"""Tools that are run from a checkout. Without this file, any installed package called `scripts` would hide them."""
