"""Ways to damage a file, for the tests that a reader gives a result or a clear error."""

from hypothesis import strategies as st

from vit_jax import UserError

TOKENS = [
    b'"',
    b",",
    b";",
    b"\t",
    b"\n",
    b"\r",
    b"\0",
    b"\xff",
    b"-1",
    b"nan",
    b"9" * 5000,
    b"\xc2\xb2",
]
# Each is a place, from 0 to 1, how many bytes go there, and what comes.
EDITS = st.lists(
    st.tuples(
        st.floats(0, 1),
        st.sampled_from([0, 1, 1, 4, 10**6]),
        st.sampled_from(TOKENS) | st.binary(max_size=4),
    ),
    min_size=1,
    max_size=3,
)
VALUES = st.sampled_from(
    [None, True, 0, -1, 3, 0.5, 10**30, float("nan"), "", "x", [], [0], [[2]], {}, {"a": 1}]
)


def edited(sound, edits):
    data = bytearray(sound)
    for place, length, new in edits:
        start = int(place * len(data))
        data[start : start + length] = new
    return data


def is_read(read, file):
    try:
        return read(file) is not None
    except UserError as error:
        assert len(str(error)) > 20
        return False


def places(tree):
    """Each holder with a key. Of a list, only the first entry counts."""
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree[:1]):
        yield tree, key
        yield from places(value) if isinstance(value, dict | list) else ()
