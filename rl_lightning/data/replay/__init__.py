"""Replay: storage, selectors that pick rows from it, and views that turn those into minibatches."""
