"""The pieces that every format's parser is built from. They run in rank 0, as a reply streams."""
