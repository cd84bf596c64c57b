"""Data flows one way through the folders, and the docs name what there is."""

import ast
import re
from pathlib import Path

import pytest

import activation_client
from activation_server.config import Config, Model, Source

ROOT = Path(__file__).parents[1]
STAGES = [
    *("config", "storage", "models", "sources", "tokens", "harvest", "buffer", "stream"),
    *("recording", "queries", "sharing", "transport", "rpc", "relay", "cluster", "commands"),
]


def imports_under(folder):
    nodes = [node for path in folder.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    plain = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    return plain | {node.module for node in nodes if isinstance(node, ast.ImportFrom)}


def test_every_folder_is_a_stage():
    assert {path.parent.name for path in ROOT.glob("server/activation_server/*/__init__.py")} == set(STAGES)


@pytest.mark.parametrize("stage", STAGES)
def test_a_stage_imports_only_earlier_stages_and_its_own_libraries(stage):
    imported = imports_under(ROOT / "server" / "activation_server" / stage)
    later = {f"activation_server.{name}" for name in STAGES[STAGES.index(stage) + 1 :]}
    owners = {
        "grpc": ["transport", "rpc", "relay", "cluster", "commands"],
        "ray": ["cluster"],
        "transformer_lens": ["models"],
        "peft": ["models"],
        "datasets": ["sources"],
    }

    assert not {".".join(name.split(".")[:2]) for name in imported} & later
    assert all(stage in owners.get(name.split(".")[0], [stage]) for name in imported)


@pytest.mark.parametrize(("table", "page"), [(Config, "config.md"), (Model, "models.md"), (Source, "data.md")])
def test_every_key_is_documented(table, page):
    text = (ROOT / "docs" / page).read_text()

    assert [key for key in table.model_fields if f"`{key}`" not in text] == []


def test_every_public_name_is_documented():
    text = "".join(path.read_text() for path in (ROOT / "docs").rglob("*.md"))

    assert [name for name in activation_client.__all__ if not re.search(rf"\b{name}\b", text)] == []


def test_every_link_in_the_docs_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], (page, anchor)


@pytest.mark.parametrize("stage", STAGES)
def test_the_server_takes_from_the_client_only_its_core_the_protocol_and_the_means_to_read_as_a_trainer(stage):
    imported = imports_under(ROOT / "server" / "activation_server" / stage)
    parts = {name.split(".")[1] for name in imported if name.startswith("activation_client.")}
    allowed = {"core"}
    if STAGES.index(stage) >= STAGES.index("transport"):
        allowed |= {"v1"}
    allowed |= {"relay": {"stream", "options"}, "cluster": {"stream"}, "commands": {"stream"}}.get(stage, set())

    assert parts <= allowed


def test_the_client_never_imports_the_server():
    assert [name for name in imports_under(ROOT / "client") if name.startswith("activation_server")] == []


def test_the_internals_page_names_every_stage_and_only_files_that_exist():
    text = (ROOT / "docs" / "internals.md").read_text()
    sources = [str(path) for folder in ("client", "server", "tests") for path in (ROOT / folder).rglob("*.py")]

    assert [stage for stage in STAGES if f"`{stage}/`" not in text] == []
    assert [
        name for name in re.findall(r"`([\w/]+\.py)`", text) if not any(s.endswith("/" + name) for s in sources)
    ] == []
