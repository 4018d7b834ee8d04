"""Stored signatures cover a record's tag, so a tag must outlast any renaming of its class."""

import pytest

import hivetrain.experts.rankings
import hivetrain.protocol.messages  # noqa: F401
from hivetrain.protocol.wire import Message, TaggedRecord


def test_the_tags_of_signed_records_are_the_released_ones():
    released = {"Announcement", "Commit", "Deputy", "Fingerprint", "Invitation", "Manifest", "Order", "Report"}
    assert released | {"RollbackOrder", "Statement"} <= {kind.tag for kind in TaggedRecord.__subclasses__()}


def test_two_messages_cannot_share_a_tag():
    with pytest.raises(TypeError, match="two messages have the tag Hello"):

        class Greeting(Message, tag="Hello"):
            pass
