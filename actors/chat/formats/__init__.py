"""One file or folder for each chat format. `record` says what a format declares, and `registry` lists them."""
