"""Block masks: their states and lists, and building, showing and storing them."""
