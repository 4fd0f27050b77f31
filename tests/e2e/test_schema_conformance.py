"""The rule of structured output, judged by Python's `jsonschema` and `re`: all that a grammar lets
be written is valid, and all that is valid can be written, unless the refusal names a keyword."""

import datetime
import ipaddress
import itertools
import json
import os
import random
import re
import subprocess
import uuid
from collections import Counter
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from cell import ROOT
from random_schemas import random_pattern, random_schema, random_text, random_value

# A longer run: LOCKSTEP_RANDOM_SCHEMAS=20000.
SCHEMAS = int(os.environ.get("LOCKSTEP_RANDOM_SCHEMAS", "400"))
REFUSALS = {"refused", "unsatisfiable", "too large"}
DRAFTS = {
    "draft4": jsonschema.Draft4Validator,
    "draft6": jsonschema.Draft6Validator,
    "draft7": jsonschema.Draft7Validator,
    "draft2019-09": jsonschema.Draft201909Validator,
    "draft2020-12": jsonschema.Draft202012Validator,
}


@pytest.fixture(scope="module")
def probe():
    """Asks tests/api/grammar_probe.cc."""
    program = ROOT / "build" / "grammar_probe"
    with subprocess.Popen(
        [program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as it:

        def ask(request, texts=(), samples=12, seed=0):
            question = {"request": request, "texts": texts, "samples": samples, "seed": seed}
            print(json.dumps(question), file=it.stdin, flush=True)
            answer = json.loads(it.stdout.readline())
            assert not answer.get("dead_ends"), request
            answer["samples"] = [bytes(sample).decode() for sample in answer.get("samples", [])]
            return answer

        yield ask


def spellings(value):
    """Its JSON with every order of members, since a grammar may fix one. Numbers have no exponent,
    and whole ones no fraction."""
    if isinstance(value, float):
        return [str(int(value)) if value.is_integer() else f"{Decimal(repr(value)):f}"]
    if isinstance(value, list):
        return [f"[{', '.join(items)}]" for items in itertools.product(*map(spellings, value))]
    if not isinstance(value, dict):
        return [json.dumps(value, ensure_ascii=False)]
    members = [[f"{spellings(k)[0]}:{text}" for text in spellings(v)] for k, v in value.items()]
    orders = (itertools.permutations(one) for one in itertools.product(*members))
    return ["{" + ",".join(order) + "}" for order in itertools.chain(*orders)]


def try_values(probe, schema, values, seed=0):
    """The probe's answer, in which `writable` is by value."""
    texts = [spellings(value) for value in values]
    answer = probe({"json_schema": schema}, [*itertools.chain(*texts)], seed=seed)
    if "error" not in answer:
        flags = iter(answer["writable"])
        answer["writable"] = [sum(itertools.islice(flags, len(some))) > 0 for some in texts]
    return answer


def kind_of_refusal(error, schema, any_is_valid):
    """One of REFUSALS, or else what is wrong with it."""
    if error.startswith("no reply can satisfy"):
        return f"wrongly {schema}" if any_is_valid else "unsatisfiable"
    if error.startswith("too large: schema"):
        return "too large"
    keyword = re.match(r"(?s)schema.*?\.([$\w]+)(\[\d+\])? is .*cannot be enforced", error)
    return "refused" if keyword and json.dumps(keyword[1]) in json.dumps(schema) else error


def test_random_schemas(probe):
    counts = Counter()
    for seed in range(SCHEMAS):
        dice = random.Random(seed)
        schema = random_schema(dice)
        is_valid = jsonschema.Draft202012Validator(schema).is_valid
        values = [random_value(dice) for _ in range(30)]
        values = [value for value in values if len(spellings(value)) < 30]
        # Python alone lets $ hold before a final line feed, so dialects differ on such strings.
        values = [value for value in values if '\\n"' not in json.dumps(value)]
        valid = [is_valid(value) for value in values]
        answer = try_values(probe, schema, values, seed)
        if "error" in answer:
            counts[kind_of_refusal(answer["error"], schema, any(valid))] += 1
            continue
        for value, writable, wanted in zip(values, answer["writable"], valid, strict=True):
            assert writable == wanted, (seed, schema, value)
            counts["valid" if wanted else "invalid"] += 1
        for sample in answer["samples"]:
            assert is_valid(json.loads(sample)), (seed, schema, sample)
            counts["samples"] += 1
    print(counts)
    assert set(counts) <= REFUSALS | {"valid", "invalid", "samples"}
    assert counts["refused"] < SCHEMAS / 4 and counts["too large"] < SCHEMAS / 100
    assert min(counts["valid"], counts["invalid"], counts["samples"]) > SCHEMAS * 4


def test_random_regular_expressions(probe):
    matches = 0
    for seed in range(SCHEMAS):
        dice = random.Random(seed)
        pattern = random_pattern(dice)
        texts = [random_text(dice) for _ in range(60)]
        # Python alone lets $ hold before a final line feed.
        judge = re.compile(pattern.replace("$", r"\Z"))
        wanted = [bool(judge.fullmatch(text)) for text in texts]
        answer = probe({"regex": pattern}, texts, samples=6, seed=seed)
        assert answer.get("writable", [False] * len(texts)) == wanted, (pattern, answer)
        assert all(re.fullmatch(pattern, text) for text in answer["samples"] if len(text) < 20)
        matches += sum(wanted)
    assert matches > SCHEMAS


def test_numbers_keep_within_their_bounds_once_rounded(probe):
    edges = [0, 1, -1, 0.1, 1e-8, 1e-7, 99.95, -273.15, 1e15, 2**63 - 1, -(2**63), 1e30]
    for low, high in itertools.combinations(sorted(edges), 2):
        for names in (("minimum", "maximum"), ("exclusiveMinimum", "exclusiveMaximum")):
            schema = {"type": "number", **dict(zip(names, (low, high), strict=True))}
            is_valid = jsonschema.Draft202012Validator(schema).is_valid
            near = [f"{edge:.0f}.{digit * 20}" for edge in (0, 1, 99) for digit in "09"]
            answer = probe({"json_schema": schema}, near, samples=4)
            written = [*itertools.compress(near, answer["writable"]), *answer["samples"]]
            assert all(is_valid(json.loads(text)) for text in written), (schema, written)
            values = [*edges, low / 2 + high / 2]
            assert try_values(probe, schema, values)["writable"] == list(map(is_valid, values))


@pytest.mark.parametrize(
    ("name", "parse", "valid", "invalid"),
    [
        ("date", datetime.date.fromisoformat, "2000-02-29", "1900-02-29"),
        ("time", datetime.time.fromisoformat, "23:59:59.5+05:30", "24:00:00Z"),
        (
            "date-time",
            datetime.datetime.fromisoformat,
            "2024-02-29T08:00:00Z",
            "2024-04-31T08:00:00Z",
        ),
        ("ipv4", ipaddress.IPv4Address, "10.0.255.1", "10.0.256.1"),
        ("ipv6", ipaddress.IPv6Address, "fe80::1:10.0.0.1", "1::2::3"),
        ("uuid", uuid.UUID, "123e4567-e89b-12d3-A456-426614174000", "123e4567"),
        ("duration", None, "P1Y2DT3M", "P1YT"),
        ("email", None, "a.b+c@example.com", "a..b@example.com"),
        ("hostname", None, "a-1.example", "a-.example"),
        ("uri", None, "https://me@[::1]:80/a%20b?c=/#d", "/a/b"),
        ("uri-reference", None, "../a:b?c", "a b"),
        ("uri-template", None, "/users/{id}{?a,b*}", "/{id"),
        ("json-pointer", None, "/a~1b/0", "/a~2"),
        ("relative-json-pointer", None, "1/a", "01"),
    ],
)
def test_formats(probe, name, parse, valid, invalid):
    answer = try_values(probe, {"type": "string", "format": name}, [valid, invalid])
    assert answer["writable"] == [True, False]
    for sample in answer["samples"] if parse else []:
        parse(json.loads(sample))


class Colour(Enum):
    RED = "red"
    GREEN = "grün"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    colours: set[Colour]
    scores: dict[Colour, int]


class Dog(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")
    kind: Literal["dog"]
    name: str = pydantic.Field(min_length=1, max_length=8, pattern=r"^\S")
    weight: float = pydantic.Field(gt=0, le=100)
    born: datetime.date | None = None
    page: pydantic.HttpUrl | None = None
    place: tuple[int, bool] = (0, False)
    friends: list[Annotated["Cat | Dog", pydantic.Field(discriminator="kind")]] = []


# As Zod 4 writes an object with an e-mail address, a password and an integer.
ZOD = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {
        "email": {
            "type": "string",
            "format": "email",
            "pattern": r"^(?!\.)(?!.*\.\.)[\w.]+@\w+\.[a-z]{2,}$",
        },
        "password": {"type": "string", "minLength": 8, "pattern": r"^(?=.*[A-Z])(?=.*\d).+$"},
        "age": {"type": "integer", "exclusiveMinimum": 0, "maximum": 9007199254740991},
    },
    "required": ["email", "password", "age"],
    "additionalProperties": False,
}
CAT = {"kind": "cat", "colours": ["grün", "red"], "scores": {"grün": 1, "red": 2}}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (Cat.model_json_schema(), CAT),
        (
            Dog.model_json_schema(),
            {"kind": "dog", "name": '한 "a"', "weight": 0.1, "friends": [CAT]},
        ),
        (ZOD, {"email": "a.b@c.de", "password": "secret 1A", "age": 7}),
    ],
)
def test_schemas_that_clients_make(probe, schema, value):
    answer = probe(
        {"json_schema": schema}, [json.dumps(value, ensure_ascii=False, indent=2)], samples=60
    )
    assert answer.get("writable") == [True], answer
    assert len(answer["samples"]) > 10
    for sample in answer["samples"]:
        jsonschema.validate(json.loads(sample), schema)


def test_a_one_of_whose_many_branches_each_require_another_member(probe):
    keyed = [{"properties": {key: {"type": "null"}}, "required": [key]} for key in "abcdefghijklmn"]
    values = [{"n": None}, {"a": None, "n": None}, {}]
    answer = try_values(probe, {"type": "object", "oneOf": keyed}, values)
    assert answer.get("writable") == [True, False, False], answer


def inviting_other_members(schema):
    """Members that `properties` does not list are written only on request."""
    if isinstance(schema, list):
        return [inviting_other_members(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    opened = {key: inviting_other_members(part) for key, part in schema.items()}
    if isinstance(schema.get("properties"), dict):
        opened["properties"] = {
            k: inviting_other_members(v) for k, v in schema["properties"].items()
        }
        opened.setdefault("additionalProperties", True)
    return opened


def suite_groups(folder):
    for draft, validator in DRAFTS.items():
        for file in sorted((folder / draft).glob("*.json")):
            # We assert formats, as the suite's optional tests do, and know no other vocabularies.
            if file.stem not in ("format", "vocabulary"):
                for group in json.loads(file.read_text()):
                    # Keywords beside a $ref apply in every draft, as they do since 2019.
                    overrides = group["description"] == "ref overrides any sibling keywords"
                    if isinstance(group["schema"], dict) and not overrides:
                        yield validator, group


def test_json_schema_test_suite(probe):
    if "LOCKSTEP_SCHEMA_SUITE" not in os.environ:
        pytest.skip("LOCKSTEP_SCHEMA_SUITE does not name the JSON Schema Test Suite's tests folder")
    counts = Counter()
    faults = []
    for validator, group in suite_groups(Path(os.environ["LOCKSTEP_SCHEMA_SUITE"])):
        draft = validator.META_SCHEMA["$schema"]
        schema, tests = {"$schema": draft} | group["schema"], group["tests"]
        values = [test["data"] for test in tests]
        answer = try_values(probe, schema, values)
        if "error" in answer:
            counts[
                kind_of_refusal(answer["error"], schema, any(test["valid"] for test in tests))
            ] += 1
            continue
        counts["compiled"] += 1
        invited = try_values(probe, inviting_other_members(schema), values).get("writable")
        for i, test in enumerate(tests):
            counts["valid" if test["valid"] else "invalid"] += 1
            if test["valid"] and not answer["writable"][i] and invited and invited[i]:
                counts["unlisted members"] += 1
            elif answer["writable"][i] != test["valid"]:
                faults.append((validator.__name__, schema, test))
        # Python's `re` lacks \p, and jsonschema fails the suite of 2019 on unevaluated members.
        text = json.dumps(schema)
        if "\\p{" not in text and not ("2019" in text and "unevaluatedProperties" in text):
            faults += [
                (schema, s)
                for s in answer["samples"]
                if not validator(schema).is_valid(json.loads(s))
            ]
            counts["samples"] += len(answer["samples"])
    print(counts)
    assert set(counts) <= REFUSALS | {"compiled", "valid", "invalid", "unlisted members", "samples"}
    assert not faults, "\n".join(map(str, faults))
    assert counts["compiled"] > 4 * counts["refused"] > 0
