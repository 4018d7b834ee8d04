import hivetrain


def test_settings_come_from_the_script_then_a_file_then_variables(tmp_path, monkeypatch):
    (tmp_path / "run.yaml").write_text("max_steps: 1e3\nmin_peers: 2\n")
    monkeypatch.setenv("HIVETRAIN_MIN_PEERS", "3")
    monkeypatch.setenv("HIVETRAIN_DEVICE", "cpu")
    settings = hivetrain.read_settings(tmp_path / "run.yaml", run_id="a", max_steps=5, min_peers=1)
    assert settings == {"run_id": "a", "max_steps": "1e3", "min_peers": "3", "port_mapping": "false"}
