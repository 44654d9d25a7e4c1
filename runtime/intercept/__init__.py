"""Reaches into NNX and Linen modules: their paths and calls, and the wrapping that transforms them."""
