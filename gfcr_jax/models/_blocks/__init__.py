"""The blocks that a decoder layer is made of."""
