"""Parts that change a batch or add a loss, in any module."""
