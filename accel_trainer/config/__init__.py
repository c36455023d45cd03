"""The settings: their schema, and how text becomes them."""
