from hivetrain.transport.libp2p.load_balancing import split_by_bandwidth


def test_many_peers_share_in_proportion():
    assert split_by_bandwidth(600, (50.0, 150.0, None, 0.0) * 100) == (1, 3, 2, 0) * 100


def test_equal_links_share_evenly():
    assert split_by_bandwidth(6, (100.0, None, 0.0, 100.0)) == (2, 2, 0, 2)


def test_the_only_peer_to_state_a_slow_link_is_spared():
    assert split_by_bandwidth(6, (None, 5.0, None, None)) == (2, 0, 2, 2)
