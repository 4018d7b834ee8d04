import pytest

from hivetrain.config.run import RunSettings
from hivetrain.errors import ConfigError


def parse(**changes):
    return RunSettings.parse({"run_id": "test", "target_batch_size": 64, **changes})


@pytest.mark.parametrize(("spelling", "codec"), [("FLOAT16", "fp16"), ("NONE", "none"), ("Int8", "int8")])
def test_hivemind_codec_names(spelling, codec):
    assert parse(compression=spelling).compression == codec


@pytest.mark.parametrize(("text", "number"), [("1e3", 1000), ("10_000", 10000), ("64.0", 64), ("none", None)])
def test_whole_numbers_as_people_write_them(text, number):
    assert parse(max_steps=text).max_steps == number


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"batch_size_lead": 64}, r"less than target_batch_size \(64\)"),
        ({"max_steps": 0}, "max_steps: 0 .* greater than 0"),
        ({"max_steps": "1.5"}, "max_steps: '1.5' .* integer"),
        ({"max_steps": True}, "True is not a number"),
        ({"max_grad_norm": "nan"}, "finite"),
        ({"compression": "int2"}, "'none', 'fp16', 'bf16', 'int8', 'int4' or 'ternary'"),
        ({"strategy": "topk"}, "'gradients', 'diloco', 'sparse' or 'slices'"),
        ({"top_k": 5000}, "top_k: 5000 .* 4096"),
        ({"window_seconds": 0}, "window_seconds: 0 "),
        ({"run_id": "a\x1b[2Jb"}, "control character"),
        ({"max_stepz": 1}, "max_stepz: no such setting; did you mean max_steps"),
    ],
)
def test_bad_values_get_one_line(changes, message):
    with pytest.raises(ConfigError, match=message) as caught:
        parse(**changes)
    assert str(caught.value).isprintable()


def test_a_misspelt_required_key_is_named_as_misspelt():
    with pytest.raises(ConfigError, match="did you mean target_batch_size"):
        RunSettings.parse({"run_id": "test", "target_batchsize": 64})
