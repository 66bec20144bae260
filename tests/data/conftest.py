import logging

import pytest


@pytest.fixture
def logged(caplog, monkeypatch):
    """What the data package logs, whether or not a command has set up logging in this process."""
    logger = logging.getLogger("rankfold.data")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.INFO, logger.name)
    return caplog
