"""What the property tests share: their settings, valid records of any kind, and ways to spoil them."""

import contextlib
import math
import tracemalloc

from hypothesis import HealthCheck, reject, settings
from hypothesis import strategies as st

from hivetrain.config.registry import REGISTRIES
from hivetrain.config.subnet import SubnetRules

# Each stands in for a value somewhere in a valid tree.
WRONG_VALUES = [
    *(None, True, -1, 2**64 - 1, 0.5, 1e308, math.nan, math.inf, -math.inf),
    *("", "nan", "\x1b[2J\n", "x" * 3000, b"", b"\xff" * 33, [], [[]], [0] * 40, {}, {"": None}),
]


def seeded(examples):
    """The same examples in every run, and no verdict that depends on the machine's speed."""
    return settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


def records(kind):
    """Valid instances of a pydantic model, drawn from its schema, so that a new kind or field needs nothing here."""
    return _values(kind.__pydantic_core_schema__, {})


def _values(schema, shared):
    def inner(part):
        return _values(part, shared)

    sizes = {"min_size": schema.get("min_length", 0)}
    sizes["max_size"] = min(schema.get("max_length", math.inf), sizes["min_size"] + 3)
    match schema["type"]:
        case "definitions":
            shared.update({each["ref"]: each for each in schema["definitions"]})
            return inner(schema["schema"])
        case "definition-ref":
            return st.deferred(lambda: inner(shared[schema["schema_ref"]]))
        case "model":
            return inner(schema["schema"]).map(lambda fields: _built(schema["cls"], fields))
        case "model-fields":
            fields = {name: inner(field["schema"]) for name, field in schema["fields"].items()}
            # The schema says only that these are text.
            known = {name: st.sampled_from(list(REGISTRIES[name].built_in)) for name in fields if name in REGISTRIES}
            return st.fixed_dictionaries(fields | known)
        case "default" | "function-before" | "function-after" | "function-wrap":
            return inner(schema["schema"])
        case "nullable":
            return st.none() | inner(schema["schema"])
        case "union":
            return st.one_of(*map(inner, schema["choices"]))
        case "literal" | "enum":
            return st.sampled_from(schema.get("expected") or schema["members"])
        case "tuple" if "variadic_item_index" not in schema:
            return st.tuples(*map(inner, schema["items_schema"]))
        case "tuple":
            return st.lists(inner(schema["items_schema"][0]), **sizes).map(tuple)
        case "named-tuple":
            return st.builds(schema["cls"], **{field["name"]: inner(field["schema"]) for field in schema["fields"]})
        case "list":
            return st.lists(inner(schema["items_schema"]), **sizes)
        case "dict":
            return st.dictionaries(inner(schema["keys_schema"]), inner(schema["values_schema"]), **sizes)
        case "int":
            low, high = schema.get("ge", schema.get("gt", -(2**63)) + 1), schema.get("le", schema.get("lt", 2**63) - 1)
            return st.integers(low, high)
        case "float":
            low, high = schema.get("ge", schema.get("gt")), schema.get("le", schema.get("lt"))
            open_ends = {"exclude_min": "gt" in schema, "exclude_max": "lt" in schema}
            return st.floats(low, high, allow_nan=False, allow_infinity=False, **open_ends)
        case "str" if "pattern" in schema:
            return st.from_regex(schema["pattern"], fullmatch=True)
        case "str":
            return st.text(st.characters(categories=["L", "N", "P"]), **sizes)
        case "bytes":
            return st.binary(**sizes)
        case "bool":
            return st.booleans()
        case "any":
            return st.none() | st.integers()
    raise NotImplementedError(f"add the schema type {schema['type']!r} here")


def _built(kind, fields):
    # A subnet's settings are bound by so many rules across fields that random ones are hardly ever valid.
    off_any_subnet = {name: value for name, value in fields.items() if name not in SubnetRules.model_fields}
    for values in (fields, off_any_subnet):
        with contextlib.suppress(ValueError):
            return kind(**values)
    return reject()  # a rule across fields, which the schema does not show


def with_one_mistake(tree):
    """Every copy of a tree of dicts and sequences in which one node is a wrong value, or is left out."""
    yield from WRONG_VALUES
    if isinstance(tree, dict):
        for key, value in tree.items():
            yield {other: kept for other, kept in tree.items() if other != key}
            yield from ({**tree, key: wrong} for wrong in with_one_mistake(value))
    elif isinstance(tree, list | tuple):
        for index, item in enumerate(tree):
            yield [*tree[:index], *tree[index + 1 :]]
            yield from ([*tree[:index], wrong, *tree[index + 1 :]] for wrong in with_one_mistake(item))


def flipped(data, bit):
    changed = bytearray(data)
    changed[bit // 8 % len(data)] ^= 1 << bit % 8
    return bytes(changed)


def with_one_bit_flipped(data, most=200):
    # An odd stride reaches every place in a byte.
    return (flipped(data, bit) for bit in range(0, 8 * len(data), 8 * len(data) // most | 1))


@contextlib.contextmanager
def allocating_at_most(size):
    tracemalloc.start()
    try:
        yield
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak <= size
