"""Seeded JSON schemas, values and patterns, over an alphabet so small that they often meet."""

import random
from collections.abc import Callable
from typing import Any

KEYS = ["a", "b", "ab", "x"]
CHARACTERS = 'aab1-x "\\\n\f한😀'
NUMBERS = [0, 1, 2, 3, 6, 10, 12, 100, -1, -12, 0.5, 1.25, 9.99, -0.5, 1e-8, 2**53 + 1]
TYPES = ["null", "boolean", "string", "integer", "number", "array", "object"]
ATOMS = ["a", "b", "1", "-", '"', r"\\", r"\n", ".", r"\d", r"\s", r"\S", "[ab]", "[^a]", "[가-힣]"]
COUNTS = ["", "", "", "?", "*", "+", "{2}", "{1,2}", "{2,}", "*?"]


def random_text(dice: random.Random) -> str:
    return "".join(dice.choices(CHARACTERS, k=dice.randint(0, 4)))


def random_value(dice: random.Random, depth: int = 2) -> Any:
    kind = dice.randrange(8 if depth else 5)
    if kind < 5:
        scalars: list[list[Any]] = [
            [None, True, False],
            [random_text(dice)],
            KEYS,
            NUMBERS,
            NUMBERS,
        ]
        return dice.choice(scalars[kind])
    if kind == 5:
        return [random_value(dice, depth - 1) for _ in range(dice.randint(0, 3))]
    return {key: random_value(dice, depth - 1) for key in dice.sample(KEYS, dice.randint(0, 3))}


def random_pattern(dice: random.Random, depth: int = 1) -> str:
    def part() -> str:
        if depth and dice.random() < 0.25:
            opening = dice.choice(["(", "(?:", "(?=", "(?!"])
            count = dice.choice(COUNTS) if opening in ("(", "(?:") else ""
            return f"{opening}{random_pattern(dice, depth - 1)}){count}"
        return dice.choice(ATOMS) + dice.choice(COUNTS)

    def branch() -> str:
        start, end = (anchor if depth and dice.random() < 0.5 else "" for anchor in "^$")
        return start + "".join(part() for _ in range(dice.randint(1, 3))) + end

    return "|".join(branch() for _ in range(dice.choice([1, 1, 2])))


def _keywords(dice: random.Random, depth: int) -> dict[str, Any]:
    """One keyword, or a few that belong together."""

    def inner() -> Any:
        return random_schema(dice, depth - 1)

    def inside() -> Any:  # Of an array or an object, where a schema may recur.
        return {"$ref": "#"} if dice.random() < 0.1 else inner()

    def keys() -> list[str]:
        return dice.sample(KEYS, dice.randint(1, 2))

    side = dice.choice(["min", "max"])
    flat: list[Callable[[], dict[str, Any]]] = [
        lambda: {"type": dice.choice(TYPES)},
        lambda: {"type": dice.sample(TYPES, 3)},
        lambda: {"const": random_value(dice, 1)},
        lambda: {"enum": [random_value(dice, 1) for _ in range(4)]},
        lambda: {f"{side}imum": dice.choice(NUMBERS)},
        lambda: {f"exclusive{side.title()}imum": dice.choice(NUMBERS)},
        lambda: {"multipleOf": dice.choice([2, 3, 10, 60])},
        lambda: {side + dice.choice(["Length", "Items", "Properties"]): dice.randint(0, 3)},
        lambda: {"pattern": random_pattern(dice)},
        lambda: {"required": keys()},
        lambda: {"dependentRequired": {dice.choice(KEYS): keys()}},
    ]
    nested: list[Callable[[], dict[str, Any]]] = [
        lambda: {
            "properties": {key: inside() for key in keys()},
            "additionalProperties": dice.choice([True, False, inside()]),
        },
        lambda: {"patternProperties": {dice.choice(["^a", "b", "^.$"]): inside()}},
        lambda: {"propertyNames": dice.choice([{"enum": keys()}, {"maxLength": 1}])},
        lambda: {"dependentSchemas": {dice.choice(KEYS): inner()}},
        lambda: {"items": inside()},
        lambda: {"items": {"enum": dice.sample(NUMBERS + KEYS, 6)}, "uniqueItems": True},
        lambda: {"prefixItems": [inside(), inside()]},
        lambda: {"contains": inside(), f"{side}Contains": dice.randint(0, 2)},
        lambda: {dice.choice(["allOf", "anyOf", "oneOf"]): [inner(), inner()]},
        lambda: {"oneOf": [inner(), inner(), inner()]},
        lambda: {"not": inner()},
        lambda: {"if": inner(), "then": inner(), "else": inner()},
    ]
    return dice.choice(flat + nested * 2 if depth else flat)()


def random_schema(dice: random.Random, depth: int = 2) -> dict[str, Any]:
    schema: dict[str, Any] = {}
    for _ in range(dice.randint(1, 3)):
        schema |= _keywords(dice, depth)
    return schema
