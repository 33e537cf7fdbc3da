"""The logger through which the library tells people what it is doing."""

import logging

logger = logging.getLogger("rl_lightning")
logger.setLevel(logging.INFO)
if not logging.getLogger().hasHandlers():
    logger.addHandler(logging.StreamHandler())
    logger.propagate = False
