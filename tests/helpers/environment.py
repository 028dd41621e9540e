"""What the environment asks of the tests."""

import os

import pytest

needs_models = pytest.mark.skipif(
    os.environ.get("INLOCO_TEST_MODELS") != "1", reason="set INLOCO_TEST_MODELS=1 to download and run models"
)


def seeds(*usual):
    """`range(*usual)`, unless INLOCO_TEST_SEEDS=start:stop asks for a longer search."""
    asked = os.environ.get("INLOCO_TEST_SEEDS")
    return range(*map(int, asked.split(":") if asked else usual))
