"""States that another study stored, read and checked behind one interface."""
