import meshard
import pytest


@pytest.fixture(scope="session")
def context():
    """It is never closed, so that a failed test's exit status ends the other ranks."""
    return meshard.Context(timeout=60)


@pytest.fixture
def world(context):
    return context.world
