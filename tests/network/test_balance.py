from hivetrain.network.balance import split_by_bandwidth


def test_many_peers_share_in_proportion():
    assert split_by_bandwidth(600, (10.0, 30.0, None, 0.0) * 100) == (1, 3, 2, 0) * 100


def test_equal_links_share_evenly():
    assert split_by_bandwidth(6, (50.0, None, 0.0, 50.0)) == (2, 2, 0, 2)
