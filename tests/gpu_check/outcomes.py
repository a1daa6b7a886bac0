"""A pytest plugin that writes each outcome as it comes, so that a run that is cut off loses none."""

import json
import os
import re

import pytest

OPTIONAL = ("transformers", "tokenizers", "diffusers", "peft", "jsonargparse", "matplotlib", "deepspeed")


def pytest_addoption(parser):
    parser.addoption("--outcomes", metavar="FILE", help="where to write outcomes, one JSON object a line")


def pytest_configure(config):
    if config.getoption("--outcomes") and not hasattr(config, "workerinput"):
        config.pluginmanager.register(Recorder(config.getoption("--outcomes")))


class Recorder:
    def __init__(self, path):
        self.path = os.path.abspath(path)

    def write(self, test, outcome, detail=""):
        with open(self.path, "a", encoding="utf-8") as file:
            print(json.dumps({"test": test, "outcome": outcome, "detail": detail}), file=file)

    def write_failure(self, report):
        missing = re.search(rf"No module named '({'|'.join(OPTIONAL)})'", report.longreprtext)
        if missing:
            self.write(report.nodeid, "lacks a library", missing[1])
        else:
            self.write(report.nodeid, "failed", report.longreprtext)

    def pytest_collection_finish(self, session):
        self.pytest_xdist_node_collection_finished([item.nodeid for item in session.items])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids):
        self.write(None, "collected", list(ids))

    def pytest_collectreport(self, report):
        if report.failed:
            self.write_failure(report)

    def pytest_runtest_logstart(self, nodeid):
        self.write(nodeid, "cut off")

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self.write_failure(report)
        elif report.when == "call" or report.skipped:
            self.write(report.nodeid, report.outcome)
