"""Puts a model that someone else wrote on our ops, and says what it did."""
