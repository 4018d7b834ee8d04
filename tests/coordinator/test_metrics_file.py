import json
from dataclasses import replace

import pytest

from hivetrain.coordinator.metrics_file import MetricsFile
from hivetrain.coordinator.step_metrics import StepMetrics
from hivetrain.errors import CheckpointError
from tests.support.checkpoints import full_disk


def logged(step):
    return StepMetrics(step, 1 / step, 64, 2, 1000, 0.001, None)


def column(path, name):
    return [json.loads(line)[name] for line in path.read_text().splitlines()]


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "metrics.jsonl"
    for step in (1, 2, 3, 4):
        MetricsFile(path).append(replace(logged(step), samples_per_second=10.0))
    return path


@pytest.mark.parametrize("lost_bytes", [1, 20])
def test_a_torn_line_and_unreported_steps_come_from_the_log(path, lost_bytes):
    path.write_bytes(path.read_bytes()[:-lost_bytes])
    file = MetricsFile(path)
    added = file.resume_at(6, trusted_step=2, from_log=logged)
    file.append(logged(7))

    assert column(path, "loss") == [1 / step for step in range(1, 8)]
    assert column(path, "samples_per_second")[:3] == [10.0] * 3
    assert [metrics.step for metrics in added] == ([5, 6] if lost_bytes == 1 else [4, 5, 6])


def test_damage_in_the_middle_is_mended(path):
    first, _, third, fourth = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(first + b"\0\xff\n[]\n\n" + third + third + fourth)
    MetricsFile(path).resume_at(4, trusted_step=4, from_log=logged)
    assert column(path, "step") == [1, 2, 3, 4]


def test_a_rollback_drops_the_later_lines(path):
    file = MetricsFile(path)
    file.resume_at(2, trusted_step=2, from_log=logged)
    file.append(replace(logged(3), loss=9.0))
    assert column(path, "loss") == [1, 1 / 2, 9]


def test_lines_of_an_abandoned_history_give_way_to_the_log(path):
    MetricsFile(path).resume_at(4, trusted_step=2, from_log=lambda step: replace(logged(step), loss=9.0))
    assert column(path, "loss") == [1, 1 / 2, 9, 9]


def test_a_step_that_neither_the_file_nor_the_log_has_does_not_stop_a_restart(path):
    def from_short_log(step):
        if step <= 5:
            raise CheckpointError("the commit log starts later")
        return logged(step)

    MetricsFile(path).resume_at(6, trusted_step=5, from_log=from_short_log)
    assert column(path, "step") == [1, 2, 3, 4, 6]


def test_without_a_log_it_resumes_after_the_last_whole_line(path):
    path.write_bytes(path.read_bytes()[:-20])
    assert MetricsFile(path).resume() == 3
    assert column(path, "step") == [1, 2, 3]
    assert MetricsFile(path.with_name("new.jsonl")).resume() is None


def test_a_full_disk_delays_lines_and_loses_none(path, caplog):
    file = MetricsFile(path)
    with full_disk(path.stat().st_size + 30):
        file.append(logged(5))
        file.append(logged(6))
    assert column(path, "step") == [1, 2, 3, 4]
    assert caplog.text.count("Cannot write") == 1

    file.append(logged(7))
    assert column(path, "step") == [1, 2, 3, 4, 5, 6, 7]
