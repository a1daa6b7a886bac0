"""The manual's code runs, its links lead somewhere, and its worked answers are what ``plan`` says today."""

import functools
import json
import re
import shlex
import shutil

import harness
import lightning as L
import pytest
import tiny_models
import torch
from architectures import ModelTask, text
from benchmarks import answers

from lightning_megatrain import MegaTrainStrategy, load_weights
from lightning_megatrain.cli.main import main

PAGES = [harness.ROOT / "README.md", *sorted((harness.ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|sh|yaml)\n(.*?)^```", re.MULTILINE | re.DOTALL)


class ShortTrainer(L.Trainer):
    """One step on the CPU. A Trainer for several ranks is made, and not run: ``tests/ranks`` does that."""

    def __init__(self, **options):
        super().__init__(**dict(accelerator="cpu", max_steps=1, enable_progress_bar=False) | options)

    def fit(self, *arguments, **options):
        assert isinstance(self.strategy, MegaTrainStrategy)
        if self.world_size == 1:
            super().fit(*arguments, **options)
            assert self.global_step == 1


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(L, "Trainer", ShortTrainer)
    folder, chat = (
        tiny_models.save(tmp_path / "tiny"),
        [dict(role=role, content="Hello") for role in ("user", "assistant")],
    )
    shutil.copy(PAGES[0], "README.md")
    shutil.copy(PAGES[0], "notes.txt")
    (tmp_path / "chats.jsonl").write_text(f"{json.dumps({'messages': chat})}\n" * 4)
    model = torch.nn.ModuleDict(dict(body=harness.stack(), head=torch.nn.Linear(16, 4)))
    names = dict(L=L, torch=torch, MegaTrainStrategy=MegaTrainStrategy, load_weights=load_weights, folder=folder)
    names |= dict(module=harness.Task(), model=model, MyModule=functools.partial(ModelTask, batches=text(1)))
    names["trainer"] = ShortTrainer(strategy="megatrain")
    for language, code in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        elif language == "yaml":
            (tmp_path / "settings.yaml").write_text(code)
            MegaTrainStrategy(config="settings.yaml")
        for command in re.findall(r"^megatrain (.*)", code, re.MULTILINE):
            command = re.sub(r"--steps \d+", "--steps 2", re.sub(r"--model \S+", "--model tiny", command))
            assert main(shlex.split(command, comments=True)) == 0, command


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_every_page_is_listed():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, path, anchor)
        assert page is PAGES[0] or f"(docs/{page.name})" in PAGES[0].read_text()


ROWS = list(answers.ROW.finditer(answers.PAGE.read_text()))


@pytest.mark.parametrize(
    "match", [pytest.param(row, marks=[pytest.mark.thorough] * bool(at % 12), id=row[1]) for at, row in enumerate(ROWS)]
)
def test_a_worked_answer_is_current(match):
    assert answers.row(match) == match[0], "run `make benchmark NAME=answers`"


def test_the_sample_output_is_current(monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    match = answers.SAMPLE.search(answers.PAGE.read_text())
    assert answers.sample(match) == match[0] and len(ROWS) == answers.PAGE.read_text().count("\n| `--")
