"""How a run's updates are cut into parts and encoded."""

from hivetrain.compression import Codec
from hivetrain.protocol.commit import Commit
from hivetrain.protocol.manifest import Manifest
from hivetrain.protocol.partition import Cut
from hivetrain.strategies import codec_for, partition_for
from hivetrain.strategies.layout import part_sizes


class UpdateFormat:
    """The partition and codecs of a run, which never change during it."""

    def __init__(self, manifest: Manifest) -> None:
        self._settings = settings = manifest.settings
        shapes = [spec.shape for spec in manifest.blueprint.parameters if spec.trained]
        self.partition = partition_for(settings, shapes, manifest.blueprint.buffers)
        self.codec, self._dense_codec = codec_for(settings), codec_for(settings.in_dense_rounds)
        # The most bytes that an update has in a usual round, and in a dense one.
        self.update_bytes = self.partition.update_bytes
        self.largest_update_bytes = self.partition.most_bytes

    def codec_of(self, cut: Cut) -> Codec:
        return self._dense_codec if cut.dense else self.codec

    def part_sizes(self, commit: Commit) -> list[int]:
        return part_sizes(commit, self.partition, self._settings)
