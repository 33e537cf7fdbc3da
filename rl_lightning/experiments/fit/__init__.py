"""`fit`, `validate` and `test`: from flags and configs to a Trainer."""
