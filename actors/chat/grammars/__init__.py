"""The pieces that every format's grammar is written from, in llguidance's Lark syntax."""
