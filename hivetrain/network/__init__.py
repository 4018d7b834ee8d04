"""libp2p streams and DHT records. The only package that imports hivemind."""

import logging
import sys

import torch.multiprocessing

if "hivemind" not in sys.modules:
    # Importing hivemind changes two process-wide settings. Nothing here needs either, so they are put back.
    _sharing_strategy = torch.multiprocessing.get_sharing_strategy()
    _warning_name = logging.getLevelName(logging.WARNING)
    import hivemind  # noqa: F401

    torch.multiprocessing.set_sharing_strategy(_sharing_strategy)
    logging.addLevelName(logging.WARNING, _warning_name)
