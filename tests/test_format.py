"""Results of a released format open whole, and the published schema is the current one."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner
from jsonschema import Draft202012Validator

from scaling.cli import main
from scaling.records import storage
from scaling.records.schema import schema

FORMAT_1 = Path(__file__).parent / "formats/1"
SCHEMA = json.loads((Path(__file__).parents[1] / "docs/result.schema.json").read_text())
every_sample = pytest.mark.parametrize(
    "path", sorted(FORMAT_1.glob("*.json")), ids=lambda path: path.stem
)


def written(path):
    data = json.loads(path.read_text())
    return data.get("records", [data])


def known(data, like):
    """`data` without the fields that were added after `like` was written."""
    if isinstance(like, dict):
        return {key: known(data[key], value) for key, value in like.items()}
    if isinstance(like, list):
        return [known(*pair) for pair in zip(data, like, strict=True)]
    return data


@every_sample
def test_a_sample_opens_whole(path):
    shown = CliRunner().invoke(main, ["show", "--json", str(path)])
    assert known(json.loads(shown.stdout)["records"], written(path)) == written(path)
    assert CliRunner().invoke(main, ["show", str(path)]).exit_code == 0


def test_the_samples_make_a_report(tmp_path):
    done = CliRunner().invoke(main, ["report", str(FORMAT_1), "-o", str(tmp_path)])
    assert done.exit_code == 0, done.output
    assert "skipped" not in done.stderr


def test_every_kind_and_origin_has_a_sample():
    records = [record for path in FORMAT_1.glob("*.json") for record in written(path)]
    assert {record["kind"] for record in records} == set(storage.KINDS)
    assert {each["origin"] for each in records} == {"measured", "emulated", "imported", "predicted"}


def test_the_schema_has_every_field():
    """Only names are compared, since pydantic's wording changes between its releases."""

    def fields(found):
        return {name: set(each.get("properties", ())) for name, each in found["$defs"].items()}

    assert fields(SCHEMA) == fields(schema())


@every_sample
def test_the_schema_takes_a_sample_and_refuses_it_damaged(path):
    valid = Draft202012Validator(SCHEMA).is_valid
    for record in written(path):
        assert valid(record)
        assert not valid(record | {"origin": "guessed"})
        assert "world_size" not in record or not valid(record | {"world_size": "two"})
