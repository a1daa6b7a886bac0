import argparse
import contextlib
import csv
import dataclasses
import errno
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import crew
import harness
import peft
import pytest
import shrunk
import tiny_models
import torch
import transformers
from cli.conversations import reply, user
from cli.test_bench import accelerator
from safetensors.torch import load_file

from lightning_megatrain import plan
from lightning_megatrain.cli.finetune import choices, fitting, records, writing
from lightning_megatrain.cli.finetune import loop as finetuning_loop
from lightning_megatrain.cli.finetune import model as models
from lightning_megatrain.cli.finetune import module as finetuning
from lightning_megatrain.cli.finetune.output import Output
from lightning_megatrain.cli.finetune.progress import Display
from lightning_megatrain.cli.main import main
from lightning_megatrain.cli.terminal import console
from lightning_megatrain.estimates.model import from_count

CHATS = [[user(f"Tide {'?' * n}"), reply(f"High{'.' * (n % 5)}")] for n in range(24)]
TEXT = "".join(f"Line {number % 7} of the quick brown fox.\n" for number in range(60))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_models.save(tmp_path_factory.mktemp("model"), attention_dropout=0.1)


@pytest.fixture
def finetune(model, tmp_path, capsys, monkeypatch):
    (tmp_path / "data.txt").write_text(TEXT)
    (tmp_path / "chats.jsonl").write_text("\n".join(json.dumps({"messages": each}) for each in CHATS))
    monkeypatch.setattr(finetuning, "_SAMPLE_TOKENS", 2)

    def run(*flags, output="out", steps=6, code=0, data="data.txt"):
        given = ["--model", model, "--data", tmp_path / data, "--output", tmp_path / output]
        given += ["--steps", steps] * bool(steps)
        usual = ["--accelerator", "cpu", "--lr", "0.01", "--length", "32", "--batch-size", "2"]
        capsys.readouterr()
        found = main(["finetune", *map(str, [*given, *usual, *flags])])
        printed = capsys.readouterr()
        assert found == code, printed.err
        assert code != 2 or printed.err.count("\n") == 1
        return printed.err if code == 2 else printed.out

    return run


def weights(folder):
    return load_file(folder / "model.safetensors")


def metrics(folder, name):
    with (folder / "metrics.csv").open() as file:
        return {int(row["step"]): float(row[name]) for row in csv.DictReader(file) if row[name]}


def validation_losses(printed):
    return [float(loss) for loss in re.findall(r"validation loss (\S+)", printed)]


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--lora", "4"],
        ["--preset", "LEAN"],
        pytest.param(["--lora", "--preset", "8bit"], marks=pytest.mark.thorough),
    ],
    ids=" ".join,
)
def test_it_learns_and_writes_a_folder_that_transformers_loads(flags, finetune, model, tmp_path):
    printed = finetune(*flags, "--accelerator", accelerator(), steps=12)
    before, after = validation_losses(printed)
    assert after < before - 0.1 and re.search(r"step 12/12: loss .* tokens/s, .* left", printed)
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(TEXT[:32], return_tensors="pt").input_ids
    old, new = (transformers.AutoModelForCausalLM.from_pretrained(folder) for folder in (model, tmp_path / "out"))
    assert new(tokens, labels=tokens).loss < old(tokens, labels=tokens).loss - 0.1
    assert (tmp_path / "out/adapter/adapter_model.safetensors").exists() == ("--lora" in flags)
    assert not (tmp_path / "out/unfinished").exists() and "The model says:" in printed
    for name in ("loss", "learning_rate", "gradient_norm", "tokens_per_second"):
        assert list(found := metrics(tmp_path / "out", name)) == list(range(1, 13)) and min(found.values()) > 0


def by_hand(model, steps):
    """Plain torch, with each conversation alone. Returns the model, and each step's loss and gradient norm."""
    net, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(model),
        tiny_models.tokenizer(tiny_models.CHAT_TEMPLATE),
    )
    groups = [dict(params=[p for p in net.parameters() if p.dim() == n], weight_decay=0.5 * (n - 1)) for n in (1, 2)]
    optimizer, found = torch.optim.AdamW(groups), []
    for step in range(steps):
        total = count = 0
        for each in CHATS:
            tokens = torch.tensor(tokenizer.apply_chat_template(each, return_dict=False)[:-1])
            first = len(tokenizer.apply_chat_template(each[:1], add_generation_prompt=True, return_dict=False))
            total += torch.nn.functional.cross_entropy(
                net(tokens[None]).logits[0, first - 1 : -1], tokens[first:], reduction="sum"
            )
            count += len(tokens) - first
        (total / count).backward()
        found.append([total.item() / count, torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0).item()])
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * min((step + 1) / 2, 1 - 0.9 * step / steps)
        optimizer.step()
        optimizer.zero_grad()
    return net, found


@pytest.mark.parametrize(
    "way", ["grouped", *(pytest.param(w, marks=pytest.mark.thorough) for w in ("masked", "padded"))]
)
def test_records_train_as_each_does_alone_in_plain_torch(way, finetune, tmp_path, monkeypatch):
    """Each step takes all of the rows."""
    model = tiny_models.save(
        tmp_path / "plain", tiny_models.CHAT_TEMPLATE, attention_dropout=0.0, max_position_embeddings=512
    )
    monkeypatch.setattr(
        choices, "fitting", lambda *a, real=choices.fitting: dataclasses.replace(real(*a), precision="32-true")
    )
    if way != "grouped":
        monkeypatch.setattr(choices.isolation, "best_way", lambda *_: way)
    flags = ["--model", model, "--length", 300, "--warmup", 2, "--weight-decay", 0.5, "--accelerator", accelerator()]
    flags += [
        "--validation",
        tmp_path / "chats.jsonl",
        "--accumulate",
        3 if way == "padded" else 2,
        "--batch-size",
        4 if way == "padded" else 2,
    ]
    assert "Steps: 3. Epochs: 3.00" in finetune(*flags, "--epochs", 3, data="chats.jsonl", steps=None)
    net, wanted = by_hand(model, 3)
    found = zip(*(metrics(tmp_path / "out", name).values() for name in ("loss", "gradient_norm")), strict=True)
    torch.testing.assert_close(torch.tensor(list(found)), torch.tensor(wanted), rtol=1e-4, atol=0)
    assert metrics(tmp_path / "out", "validation_loss")[0] == pytest.approx(wanted[0][0], rel=1e-5)
    # Adam turns the rounding noise in a gradient that is nearly zero into a part of a step of 0.01.
    harness.assert_same(shrunk.pretrained(tmp_path / "out").state_dict(), net.state_dict(), dict(rtol=0, atol=1e-4))


@pytest.mark.thorough
def test_it_trains_as_plain_lightning_does(finetune, tmp_path, monkeypatch):
    finetune("--accumulate", "2")
    monkeypatch.setattr(finetuning_loop, "MegaTrainStrategy", lambda **_: "auto")
    finetune("--accumulate", "2", output="plain")
    harness.assert_same(weights(tmp_path / "out"), weights(tmp_path / "plain"), dict(rtol=0, atol=1e-4))


@pytest.mark.thorough
def test_every_preset_reports_the_same_first_norm_also_to_tensorboard(finetune, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    norms = []
    for preset in ("exact", "8bit", "muon", "lean"):
        finetune("--preset", preset, "--report-to", "tensorboard", output=preset, steps=2)
        events = EventAccumulator(str(next((tmp_path / preset / "tensorboard").iterdir()))).Reload()
        charted = {each.step: each.value for each in events.Scalars("gradient_norm")}
        assert charted == pytest.approx(metrics(tmp_path / preset, "gradient_norm"))
        norms.append(charted[1])
    assert norms == pytest.approx(norms[:1] * 4, rel=0.02)


@pytest.mark.thorough
def test_weights_and_biases_gets_one_run_across_a_stop(finetune, monkeypatch):
    monkeypatch.setattr(finetuning_loop, "WandbLogger", made := mock.create_autospec(finetuning_loop.WandbLogger))
    with at_step(2, ctrl_c):
        finetune("--report-to", "wandb", code=130)
    finetune("--report-to", "wandb")
    assert len({call.kwargs["id"] for call in made.call_args_list} - {""}) == 1
    assert [call.args[1] for call in made.return_value.log_metrics.call_args_list] == [0, 1, 2, 3, 4, 5, 6, 6]


def test_the_output_stops_at_the_end_of_a_reply(finetune, tmp_path, monkeypatch):
    monkeypatch.setattr(finetuning, "_SAMPLE_TOKENS", 20)
    (template := tmp_path / "own.jinja").write_text(
        "{% for m in messages %}{{ m.content }}<start>{% endfor %}", "utf-16"
    )
    (tmp_path / "qa.csv").write_text("Ask;Say\n" + "Tide?;Hi\n" * 20 + "Tide?\n")
    flags = ["--prompt-column", "ask", "--completion-column", "say", "--chat-template", template, "--skip-bad-records"]
    printed = finetune(*flags, data="qa.csv", steps=50)
    assert "Skipped 1 bad record." in printed and "The model says:  'Hi<start>'" in printed
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    prompt = tokenizer.apply_chat_template([user("Tide?")], return_tensors="pt", return_dict=True)
    assert tokenizer.decode(shrunk.pretrained(tmp_path / "out").generate(**prompt)[0]) == "Tide?<start>Hi<start>"


@pytest.mark.parametrize("preset", ["lean", *(pytest.param(p, marks=pytest.mark.thorough) for p in ("exact", "8bit"))])
def test_adapters_are_stored_alone_and_merged_into_the_original_weights(preset, finetune, model, tmp_path, monkeypatch):
    monkeypatch.setattr(peft.peft_model, "infer_device", lambda: "cpu")
    flags = [
        "--preset",
        preset,
        "--lora",
        2,
        "--lora-alpha",
        3,
        "--lora-dropout",
        0.1,
        "--lora-targets",
        "q_proj,up_proj",
    ]
    with at_step(2, ctrl_c):
        finetune(*flags, code=130)
    stored = torch.load(tmp_path / "out/unfinished/last.ckpt")["state_dict"]
    assert {name.split(".")[-4] for name in stored} == {"q_proj", "up_proj"} and all("lora_" in name for name in stored)
    finetune(*flags, "--export")
    finetune(*flags, "--no-merge", "--export", tmp_path / "alone")
    assert "Resuming" in finetune(*flags, steps=7) and max(metrics(tmp_path / "out", "loss")) == 7
    assert [path.name for path in (tmp_path / "alone").iterdir()] == ["adapter"]
    for folder in (tmp_path / "out/step-2", tmp_path / "out"):
        adapted = peft.AutoPeftModelForCausalLM.from_pretrained(folder / "adapter")
        settings, own = adapted.peft_config["default"], adapted.state_dict()
        assert (settings.base_model_name_or_path, settings.lora_alpha, settings.lora_dropout) == (str(model), 3, 0.1)
        assert all(torch.equal(own[name.removeprefix("model.")], v) for name, v in stored.items()) == (
            "step" in folder.name
        )
        harness.assert_same(
            shrunk.pretrained(folder).state_dict(), adapted.merge_and_unload().state_dict(), harness.EXACT
        )


@pytest.mark.thorough
def test_a_stopped_run_is_exported_and_extended_but_not_onto_other_weights(finetune, tmp_path):
    model = tiny_models.save(tmp_path / "own")
    with at_step(3, ctrl_c):
        finetune("--model", model, "--epochs", 0.5, steps=None, code=130)
    finetune("--model", model, "--export", tmp_path / "early")
    stored = torch.load(tmp_path / "out/unfinished/last.ckpt")["state_dict"]
    assert all(torch.equal(value, stored[f"model.{name}"]) for name, value in weights(tmp_path / "early").items())
    shutil.copy(tmp_path / "early/model.safetensors", model)
    assert "weights of" in finetune("--model", model, code=2)
    tiny_models.save(model, tiny_models.CHAT_TEMPLATE)
    assert "template of" in finetune("--model", model, code=2)
    (model / "chat_template.jinja").unlink()
    assert "Steps: 28" in finetune("--model", model, steps=None)
    assert metrics(tmp_path / "out", "learning_rate")[4] == pytest.approx(0.01 * (1 - 0.9 * 3 / 28))


def test_a_full_disk_loses_no_work(finetune, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left")

    monkeypatch.setattr(finetuning_loop, "WORTH_SAVING", 0)
    monkeypatch.setattr(writing, "_RETRY_SECONDS", 0)
    monkeypatch.setattr("lightning_megatrain.files.checkpoint.save", full)
    monkeypatch.setattr("torch.utils.tensorboard.SummaryWriter.add_scalar", full)
    writes = iter([full, full, models.save_like])
    monkeypatch.setattr(models, "save_like", lambda *arguments: next(writes)(*arguments))
    with at_step(2, ctrl_c):
        printed = finetune("--save-every", "1e-9", "--report-to", "tensorboard", steps=4)
    assert printed.count("is dropped: [Errno 28]") == 1
    assert printed.count("Training goes on") == printed.count("Waiting for room") == 1 and weights(tmp_path / "out")


def test_a_run_that_ends_while_another_reads_its_data_keeps_its_model(finetune, tmp_path, monkeypatch):
    def slow_check(data, real=records.check):
        (tmp_path / "out").mkdir()
        (tmp_path / "out/model.safetensors").write_text("the other run's")
        return real(data)

    monkeypatch.setattr(records, "check", slow_check)
    assert "--overwrite" in finetune(code=2) and (tmp_path / "out/model.safetensors").read_text() == "the other run's"


@pytest.mark.thorough
def test_after_a_kill_at_any_change_to_the_folder_the_same_command_finishes(finetune, tmp_path, monkeypatch):
    """A kill leaves the folder as it is, so each state is a copy from before a rename or a removal."""
    states, flags = [], ["--lora", 1, "--save-every", "1e-9"]

    def copying(real):
        def change(path, *arguments, **options):
            if str(path).startswith(str(tmp_path / "whole")):
                states.append(shutil.copytree(tmp_path / "whole", tmp_path / f"killed-{len(states)}"))
            return real(path, *arguments, **options)

        return change

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink", "rmdir"):
            patch.setattr(os, name, copying(getattr(os, name)))
        finetune(*flags, output="whole", steps=2)

    def listed(folder):
        return sorted(re.sub(r"-\w+-\w+", "", str(path.relative_to(folder))) for path in folder.rglob("*"))

    distinct = {str(listed(folder)): folder for folder in states}
    assert len(distinct) > 20
    for folder in distinct.values():
        if (folder / "config.json").exists():
            finetune(*flags, "--seed", 1, output=shutil.copytree(folder, f"{folder}-other"), steps=2, code=2)
        finetune(*flags, output=folder, steps=2)
        harness.assert_same(weights(folder), weights(tmp_path / "whole"), harness.EXACT)
        assert listed(folder) == listed(tmp_path / "whole")


def test_chat_with_only_the_four_flags(model, tmp_path, capsys):
    chat = [dict(role="user", content="Hi"), dict(role="assistant", content="Hello")]
    (data := tmp_path / "chat.json").write_text(json.dumps([{"messages": chat}] * 5), encoding="utf-16")
    flags = ["--model", model, "--data", data, "--steps", 2, "--output", tmp_path / "[b]tuned"]
    assert main(["finetune", *map(str, flags)]) == 0
    assert "[b]tuned" in (printed := capsys.readouterr().out) and len(validation_losses(printed)) == 2
    assert "Hello<end>" in transformers.AutoTokenizer.from_pretrained(flags[-1]).apply_chat_template(
        chat, tokenize=False
    )


@contextlib.contextmanager
def at_step(step, action):
    def stepped(display, reached, *rest, real=Display.stepped):
        real(display, reached, *rest)
        if reached == step:
            action()

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Display, "stepped", stepped)
        yield
    signal.signal(signal.SIGINT, before)


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("flags", [["--accumulate", "2"], ["--lora", "--preset", "lean"]], ids=" ".join)
@pytest.mark.thorough
def test_after_ctrl_c_the_same_command_resumes_bit_for_bit(flags, finetune, tmp_path):
    finetune(*flags, output="whole")
    with at_step(2, ctrl_c):
        assert "Stopped after step 2 of 6" in finetune(*flags, code=130)
    with at_step(4, lambda: signal.raise_signal(signal.SIGTERM)):
        assert "Resuming" in finetune(*flags, "--overwrite", code=130)
    (settings := tmp_path / "settings.yaml").write_text("link: int8")
    assert "unfinished run with other settings" in finetune(*flags, "--config", settings, code=2)
    assert "unfinished run with no --warmup" in finetune(*flags, "--warmup", 2, code=2)
    assert "is at step 4" in finetune(*flags, steps=3, code=2)
    (tmp_path / "data.txt").write_text(TEXT + "more")
    assert "unfinished run with other data" in finetune(*flags, code=2)
    (tmp_path / "data.txt").write_text(TEXT, encoding="utf-16", newline="\r\n")
    assert "Resuming" in (printed := finetune(*flags)) and len(validation_losses(printed)) == 1
    harness.assert_same(weights(tmp_path / "out"), weights(tmp_path / "whole"), harness.EXACT)


def test_a_crash_resumes_from_the_last_timed_checkpoint(finetune, tmp_path):
    def crash():
        raise OSError("the disk is on fire")

    finetune(output="whole")
    with at_step(4, crash):
        assert "on fire" in finetune("--save-every", "1e-9", code=2)
    checkpoint = tmp_path / "out/unfinished/last.ckpt"
    whole = checkpoint.read_bytes()
    checkpoint.write_bytes(whole[:-100])
    assert "cut short" in finetune(code=2)
    checkpoint.write_bytes(whole)
    finetune()
    assert metrics(tmp_path / "out", "loss") == metrics(tmp_path / "whole", "loss")
    assert len({len((tmp_path / each / "metrics.csv").read_text().splitlines()) for each in ("out", "whole")}) == 1
    harness.assert_same(weights(tmp_path / "out"), weights(tmp_path / "whole"), harness.EXACT)


def test_a_finished_training_survives_a_failed_write_and_a_late_ctrl_c(finetune, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise OSError("the disk is full")

    finetune(output="whole", steps=2)
    with monkeypatch.context() as patch:
        patch.setattr(finetuning_loop, "WORTH_SAVING", 0)
        patch.setattr(models, "save_like", fail)
        assert "full" in finetune(steps=2, code=2)
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"unfinished", "metrics.csv"}
    monkeypatch.setattr(models, "save_like", lambda *a, real=models.save_like, **k: (ctrl_c(), real(*a, **k)))
    assert "step 2/2" not in finetune(steps=2)
    harness.assert_same(weights(tmp_path / "out"), weights(tmp_path / "whole"), harness.EXACT)


def test_a_reader_that_has_gone_does_not_end_a_run():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as file:
        (screen := console(file=file)).print("Nobody hears this.")
        assert screen.quiet


@pytest.mark.parametrize("version", [1, 2])
def test_an_unfinished_run_of_each_format_resumes(version, finetune, model, tmp_path):
    """Their files must open in every release, so never write them again."""
    shutil.copytree(Path(__file__).parent / f"unfinished_{version}", tmp_path / "out/unfinished")
    manifest = json.loads((path := tmp_path / "out/unfinished/run.json").read_text())
    manifest["chosen"].pop("weights", None)  # Another torch may draw others.
    path.write_text(json.dumps(manifest | {"given": manifest["given"] | {"model": str(model)}}))
    stored = torch.load(tmp_path / "out/unfinished/last.ckpt")
    finetune("--lora", "1", "--export", tmp_path / "early")
    for name, value in load_file(tmp_path / "early/adapter/adapter_model.safetensors").items():
        assert torch.equal(value, stored["state_dict"][f"model.{name.replace('.weight', '.default.weight')}"])
    assert "Resuming" in finetune("--lora", "1")
    assert min(metrics(tmp_path / "out", "loss")) == stored["global_step"] + 1
    path = tmp_path / "later/unfinished/run.json"
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps(manifest | {"format": 3}))
    assert "later release" in finetune(output="later", code=2)


def test_an_existing_output_is_replaced_only_when_asked(finetune, model, tmp_path):
    (tmp_path / "out").mkdir()
    finetune("--lora", steps=1)
    (tmp_path / "out/notes.txt").write_text("mine")
    before = weights(tmp_path / "out")
    assert "--overwrite" in finetune(code=2)
    for steps in (2, 6):
        assert "no model was written" in finetune("--overwrite", "--lr", "1e9", steps=steps, code=2)
    harness.assert_same(weights(tmp_path / "out"), before, harness.EXACT)
    finetune("--overwrite", steps=2)
    assert (tmp_path / "out/notes.txt").read_text() == "mine" and not (tmp_path / "out/adapter").exists()
    assert not torch.equal(weights(tmp_path / "out")["model.norm.weight"], before["model.norm.weight"])
    assert "not also the --output" in finetune("--overwrite", output=model, code=2)
    with Output(str(tmp_path / "busy"), False).claimed():
        assert "Another run" in finetune(output="busy", code=2)


def test_mistakes_are_refused_before_the_model_is_loaded(finetune, tmp_path, monkeypatch):
    monkeypatch.setattr(models.Source, "load", lambda *_: pytest.fail("it was loaded"))
    (tmp_path / "bad.jsonl").write_text('{"text": "a"}\n{"text": \n')
    transformers.BertConfig().save_pretrained(tmp_path / "bert")
    transformers.LlamaConfig(num_hidden_layers=1, vocab_size=99).save_pretrained(tmp_path / "bare")
    for flags, message in [
        (["--data", tmp_path / "bad.jsonl"], "line 2"),
        (["--validation", tmp_path / "bad.jsonl"], "line 2"),
        (["--validation-split", "test"], "no split"),
        (["--lora-alpha", "4"], "needs --lora"),
        (["--lora", "--lora-targets", "q_proj,w1"], "no matrix 'w1'"),
        (["--export"], "none to export"),
        (["--chat-template", tmp_path / "nowhere"], "Cannot read"),
        (["--data", tmp_path / "nowhere"], "does not exist"),
        (["--model", tmp_path], "config.json"),
        (["--model", tmp_path / "bert"], "only causal"),
        (["--model", tmp_path / "bare"], "tokenizer"),
        (["--output", tmp_path / "data.txt"], "is a file"),
        (["--output", tmp_path / "data.txt/below"], "Cannot write"),
        (["--length", "1"], "--length must be"),
        (["--accelerator", "abacus"], "abacus"),
        (["--config", tmp_path / "nowhere.yaml"], "settings file"),
    ]:
        assert message in finetune(*flags, code=2)
        assert not (tmp_path / "out").exists()


def test_a_model_that_does_not_fit_names_the_preset_that_would(finetune, tmp_path):
    (config := transformers.LlamaConfig(num_hidden_layers=3)).save_pretrained(tmp_path / "large")
    needs = {name: each.host_bytes for name, each in plan(config, batch_size=2, length=16).presets.items()}
    flags = ["--model", tmp_path / "large", "--host-memory"]
    assert "Pass --preset 8bit" in finetune(*flags, needs["exact"] - 10**8, code=2)
    assert "Pass --preset lean" in finetune(*flags, needs["8bit"] - 10**8, code=2)
    assert "No preset fits. Try --lora" in finetune(*flags, "1GB", code=2)


@pytest.mark.thorough
def test_two_devices_train_as_one_with_twice_the_batch(finetune, tmp_path):
    plain = tiny_models.save(tmp_path / "plain", attention_dropout=0.0)  # Each rank would draw its own masks.
    finetune("--model", plain, "--batch-size", "4", output="one")
    (script := tmp_path / "megatrain").write_text(
        "import sys\nfrom lightning_megatrain.cli.main import main\nsys.exit(main())"
    )
    flags = (
        f"--model {plain} --data data.txt --output two --steps 6 --accelerator cpu --lr 0.01 --length 32 --batch-size 2"
    )
    command = [sys.executable, script, "finetune", *flags.split(), "--devices", "2"]
    ran = subprocess.run(command, cwd=tmp_path, env=harness.child_environment() | crew.LOOPBACK, **harness.CAPTURE)
    assert ran.returncode == 0 and ran.stdout.count("Wrote the tuned model") == 1, ran.stderr
    harness.assert_same(weights(tmp_path / "two"), weights(tmp_path / "one"), dict(rtol=0, atol=1e-4))
    norms = (metrics(tmp_path / each, "gradient_norm") for each in ("one", "two"))
    assert next(norms) == pytest.approx(next(norms), rel=1e-3) and "The model says" in ran.stdout


@pytest.mark.parametrize(
    "device, has_triton, filed, compiles",
    [
        ("cuda", True, {}, True),
        ("cuda", True, {"compile": False}, False),
        ("cuda", False, {}, False),
        ("cpu", True, {}, False),
    ],
)
def test_it_compiles_on_a_card_with_triton_unless_the_settings_say_no(device, has_triton, filed, compiles, monkeypatch):
    monkeypatch.setenv("MEGATRAIN_TRITON", "1")
    monkeypatch.setattr("lightning_megatrain.kernels.fused._has_triton", lambda: True)
    monkeypatch.setattr(fitting, "has_triton", lambda: has_triton)
    flags = argparse.Namespace(config=filed, host_memory=None, matmul=None)
    assert fitting.settings_for(flags, "lean", from_count(10**6), torch.device(device)).compile is compiles


@pytest.mark.streaming
def test_records_stay_apart_in_layers_that_run_in_chunks(finetune, tmp_path):
    for setting in ("never", "always"):
        (tmp_path / "settings.yaml").write_text(f"chunk_blocks: {setting}")
        flags = "--config", tmp_path / "settings.yaml", "--accelerator", accelerator()
        finetune(*flags, "--length", 128, output=setting, steps=2, data="chats.jsonl")
    harness.assert_same(metrics(tmp_path / "always", "loss"), metrics(tmp_path / "never", "loss"))


def test_matmul_reaches_the_run_and_must_be_repeated_to_resume(finetune, tmp_path):
    wide = tiny_models.save(tmp_path / "wide", hidden_size=128, intermediate_size=128)
    finetune("--model", wide, output="native", steps=2)
    with at_step(1, ctrl_c):
        finetune("--model", wide, "--matmul", "INT8", steps=2, code=130)
    assert "another --matmul" in finetune("--model", wide, steps=2, code=2)
    assert "are multiplied in int8" in finetune("--model", wide, "--matmul", "int8", steps=2)
    ours, native = (metrics(tmp_path / name, "loss") for name in ("out", "native"))
    assert ours != native and ours == pytest.approx(native, rel=0.01)
