"""The slots of the key/value pool that no sequence owns."""

# Padding reads a slot that stays zero and writes to one that nothing reads, so it cannot spread a NaN.
ZERO_SLOT = 0
JUNK_SLOT = 1
RESERVED_SLOTS = 2
