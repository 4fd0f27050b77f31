"""Brings the lists beside this file up to date with SGLang's and vLLM's source.

    pip install --no-deps --target FOLDER sglang==1.0.1 vllm==0.36.0
    python tests/e2e/engine_options/update.py FOLDER

It reads their syntax trees, and imports neither. A line holds a name, how many words follow it
(0, 1, ? or +) and a verdict: `matters` if it can change replies or isolation, or if lockstep acts
on it, and `tunes` if not. A new name gets `unread`, which fails test_engine_options.py until
someone has read what it does. The verdicts are model-labelled, from each option's help and source.
"""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

Entry = tuple[str, str]  # A name, and how many words follow it.


def fields_in(*files: Path) -> dict[str, dict[str, ast.expr]]:
    """The annotation of each field, by class."""
    nodes = [node for file in files for node in ast.parse(file.read_text()).body]
    return {
        node.name: {
            ast.unparse(field.target): field.annotation
            for field in node.body
            if isinstance(field, ast.AnnAssign)
        }
        for node in nodes
        if isinstance(node, ast.ClassDef)
    }


def words_for(annotation: str) -> str:
    kinds = annotation.replace("Optional[", "").replace("Union[", "")
    if re.match(r"bool\]?( \| None)?$", kinds):
        return "0"
    if kinds.startswith("bool | str"):
        return "?"
    return "+" if re.match(r"(str \| )?(list|set|tuple)\[", kinds, re.I) else "1"


def added_arguments(file: Path) -> Iterator[tuple[list[str], str]]:
    """The names and the text of each call of add_argument."""
    for call in ast.walk(ast.parse(file.read_text())):
        if isinstance(call, ast.Call) and ast.unparse(call.func).endswith(".add_argument"):
            names = [str(name.value) for name in call.args if isinstance(name, ast.Constant)]
            yield [name for name in names if name.startswith("-")], ast.unparse(call)


def sglang_flags(root: Path) -> Iterator[Entry]:
    for fields in fields_in(*root.glob("srt/arg_groups/fields/*.py")).values():
        for field, annotation in fields.items():
            text = ast.unparse(annotation)
            if not text.startswith("A[") or "no_cli=True" in text:
                continue
            assert isinstance(annotation, ast.Subscript) and isinstance(annotation.slice, ast.Tuple)
            words = words_for(ast.unparse(annotation.slice.elts[0]))
            if nargs := re.search(r"nargs'?[=:] ?'([?*+])'", text):
                words = "?" if nargs[1] == "?" else "+"
            elif words == "+" and "type_parser=" in text:
                words = "1"
            renamed = re.search(r"cli_name='(.*?)'", text)
            yield renamed[1] if renamed else "--" + field.replace("_", "-"), words
            for aliases in re.findall(r"aliases=(\[.*?\])", text):
                yield from ((alias, words) for alias in ast.literal_eval(aliases))
    for names, _ in added_arguments(root / "srt/server_args.py"):
        yield from ((name, "1") for name in names)


def vllm_flags(root: Path) -> Iterator[Entry]:
    engine, front = root / "engine/arg_utils.py", root / "entrypoints/common/cli_args.py"
    classes = fields_in(*root.glob("config/*.py"), front)
    class_of = dict(re.findall(r"(\w+) = get_kwargs\((\w+)\)", engine.read_text()))
    for names, call in (*added_arguments(engine), *added_arguments(front)):
        words = "0" if re.search("store_true|BooleanOptionalAction", call) else "1"
        if (field := re.search(r"(\w+_kwargs)\['(\w+)'\]", call)) and field[1] in class_of:
            words = words_for(ast.unparse(classes[class_of[field[1]]][field[2]]))
        yield from ((name, words) for name in names)
    # vLLM has readers of its own for these lists, which take one word.
    one_word = {"allowed_origins", "allowed_methods", "allowed_headers", "middleware"}
    for name, annotation in (classes["BaseFrontendArgs"] | classes["FrontendArgs"]).items():
        words = "1" if name in one_word else words_for(ast.unparse(annotation))
        yield "--" + name.replace("_", "-"), words


def variables(folder: Path) -> Iterator[Entry]:
    sglang = (folder / "sglang/srt/environ.py").read_text()
    vllm = (folder / "vllm/envs.py").read_text()
    names = re.findall(r"^    (SGLANG_\w+) = Env", sglang, re.M)
    names += re.findall(r'^    "(VLLM_\w+)":', vllm, re.M)
    yield from ((name, "1") for name in names)


def update(file: Path, entries: Iterator[Entry]) -> None:
    lines = [line.split() for line in file.read_text().splitlines()]
    verdicts = {name: verdict for name, _, verdict in lines}
    file.write_text(
        "".join(
            f"{name} {words} {verdicts.get(name, 'unread')}\n"
            for name, words in sorted(set(entries))
        )
    )


if __name__ == "__main__":
    packages, here = Path(sys.argv[1]), Path(__file__).parent
    update(here / "sglang.txt", sglang_flags(packages / "sglang"))
    update(here / "vllm.txt", vllm_flags(packages / "vllm"))
    update(here / "variables.txt", variables(packages))
