"""Every error that hivetrain raises on purpose. A message is one line: the cause, then the fix."""


class HivetrainError(Exception):
    """The base of all hivetrain errors."""


class ConfigError(HivetrainError, ValueError):
    """A setting, an argument or a user's file is wrong."""


class NetworkError(HivetrainError):
    """A peer, or this peer's own libp2p daemon, cannot be reached."""


class ProtocolError(HivetrainError):
    """A peer sent bytes that are malformed, too large, non-finite or wrongly signed."""


class AdmissionError(HivetrainError):
    """The run does not admit this peer, or has banned it."""


class MismatchError(HivetrainError):
    """This peer's model, optimizer or version is not the run's."""


class SyncError(HivetrainError):
    """This peer cannot get, or cannot keep, the run's state."""


class CheckpointError(HivetrainError):
    """A checkpoint or a run's folder cannot be written, read or published."""


class LostRankError(HivetrainError):
    """Another rank of this peer has stopped. Unlike a fault of the network, no retry can mend it."""
