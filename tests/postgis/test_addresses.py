import sys
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import secrets
from imagery import DataError, is_vector_file, read_vectors, redact
from imagery.postgis import Address, table_address

ODD = ["p@ss", "a/b", "123/x", "123", "a b c", "a#b?c", "a:b", "it's;", 'a"b', "a&b", "50%", "é@/@"]


@pytest.mark.parametrize("odd", ODD)
@pytest.mark.parametrize(
    "form",
    [
        "postgresql://me:{}@db.invalid:5433/gis?table=t",
        "postgres://me@tenant:{}@[::1]/gis?table=t",
        "postgresql://db.invalid:5433/gis?password={}&table=t",
        "postgresql:///gis?table=t&password={}",
    ],
)
def test_a_password_is_taken_as_typed_and_never_shown(form, odd):
    password = f"{odd}xyzzy{odd}"
    text = form.format(password)
    address = Address.parse(text)
    assert (address.keywords["password"], address.table) == (password, "t")
    stored = secrets.redact_tree({"labels": text})["labels"]
    assert address.name == stored == redact(address.name) == form.format("***")
    assert "xyzzy" not in repr(address) + str(DataError(f"No polygon of {text} overlaps")) + secrets.redact(f"'{text}'")


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://me@db.invalid:5432/gis?table=a@b",
        "postgresql://${oc.env:WHO}:${oc.env:WORD}@db.invalid:5432/gis?table=t",
    ],
)
def test_an_address_without_a_password_is_stored_whole(text):
    assert secrets.redact_tree([text]) == [text]


@given(st.text(min_size=1), st.text(st.characters(exclude_characters='."', codec="utf-8"), min_size=1, max_size=12))
def test_a_built_address_is_read_back(password, table):
    address = Address.parse(table_address(f"maps.{table}", "shape", host="/a b", password=password, port=None))
    assert (address.schema, address.table, address.geometry) == ("maps", table, "shape")
    assert address.keywords == {"host": "/a b", "password": password}
    assert "password=***&table=" in address.name


@pytest.mark.parametrize(
    ("table", "parts"),
    [("Roofs 2024", (None, "Roofs 2024")), ('"v1.2"', (None, "v1.2")), ('"a.""b".c.d', ('a."b', "c.d"))],
)
def test_names(table, parts):
    for address in Address.parse(f"postgresql:///gis?table={quote(table)}"), Address.parse("postgresql:///gis", table):
        assert (address.schema, address.table) == parts


@pytest.mark.parametrize(
    ("text", "layer", "message"),
    [
        ("PG:dbname=gis password=xyzzy", None, "is named as postgresql://user@host"),
        ("postgresql:/me:xyzzy@host/gis", None, "is named as postgresql://user@host"),
        ("postgresql:///gis?table=a", "b", "`layer` can't be 'b'"),
        (f"postgresql:///gis?table={'é' * 32}", None, "longer than the 63 bytes"),
    ],
)
def test_wrong_addresses(text, layer, message):
    assert is_vector_file(text)
    with pytest.raises(ValueError, match=message) as caught:
        Address.parse(text, layer)
    assert "xyzzy" not in str(caught.value)


def test_psycopg_is_asked_for(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    for name in "reading", "database":
        monkeypatch.delitem(sys.modules, f"imagery.postgis.{name}", raising=False)
    with pytest.raises(DataError, match="needs psycopg: pip install"):
        read_vectors(table_address("t", host=tmp_path))
