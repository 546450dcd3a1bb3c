"""The kinds of image encoder, without torch."""
