import pytest

from hivetrain.protocol.partition import Partition


@pytest.mark.parametrize(
    ("values", "reducers", "alone", "parts"),
    [
        (492_160, 1, True, 1),
        (492_160, 4, False, 4),
        (5_000_000, 4, False, 32),
        (25_000_000, 2, False, 25),
        (5, 9, False, 1),
    ],
)
def test_parts_cover_the_values_and_suit_the_reducers(values, reducers, alone, parts):
    partition = Partition(values, largest=1_000_000, update_bytes=values)
    cut = partition.parts(partition.part_values(reducers, alone))
    assert len(cut) == parts
    assert [part.start for part in cut] + [values] == [0] + [part.stop for part in cut]
