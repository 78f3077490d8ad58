"""The algorithms that turn a history into a draft, each in a folder, behind one interface."""
