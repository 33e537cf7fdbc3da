"""Tabular POMDPs in Anthony Cassandra's file format."""
