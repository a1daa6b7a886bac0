"""One fine-tune, from the model's config to the folder of tuned weights."""

import contextlib
import dataclasses
import hashlib
import time
from datetime import datetime
from typing import Any

import torch
from rich.console import Console

from ...estimates.pretrained import config_of, refusal_to_tune
from ...files import checkpoint
from ...memory.cuda import fastest_precision
from ...models import isolation
from ...models.hub import is_in_bf16, located
from ...models.libraries import library
from ...proxy.quantizer import Choice, check_format
from ...units import format_count
from ..devices import resolve
from . import loop as finetuning_loop
from . import model as models
from .choices import Choices
from .corpus import Rows
from .encoding import Encoder, Rules
from .format_1 import Format1Encoder
from .job import Job
from .module import FineTune, Recipe
from .output import Output
from .preparing import Prepared
from .progress import Display
from .signals import StopRequest
from .writing import Writer

_VALIDATIONS, _FEWEST_STEPS_BETWEEN = 10, 50
_SHOWN = 300
"""Characters of a sample."""


class Tuning:
    def __init__(self, job: Job, output: Output, screen: Console, is_first: bool) -> None:
        self._job, self._output, self._screen, self._is_first = job, output, screen, is_first
        flags = self._flags = job.flags
        self._device, _ = resolve(flags.accelerator, fastest_precision(flags.accelerator), flags.devices)
        finetuning_loop.loggers(flags.report_to, output.folder, "")  # Their packages are there.
        if not screen.is_terminal:
            library("transformers").utils.logging.disable_progress_bar()
        self._config = config_of(flags.model)
        if refusal := refusal_to_tune(self._config, flags.model):
            raise ValueError(refusal)
        self._choices = Choices(flags, self._config, self._device)
        check_format(self._choices.settings.matmul, self._device)

    def run(self, resumed: dict[str, Any] | None) -> int:
        flags, output, choices = self._flags, self._output, self._choices
        chosen = resumed or ({} if self._is_first else (output.saved() or {})["chosen"])
        if is_new := not chosen:
            choices.fitting(1, 16)  # Before the data is tokenized, which may take long.
            chosen["began"] = datetime.now().isoformat(timespec="seconds")
        tokenizer, stops = (
            models.tokenizer_of(flags.model, self._job.template),
            models.stops_of(flags.model, self._config),
        )
        self._hold(chosen, "template", hashlib.blake2s(str(tokenizer.chat_template).encode()).hexdigest())
        with contextlib.ExitStack() as stack:
            prepared = stack.enter_context(contextlib.closing(self._prepared(tokenizer, stops, chosen)))
            source = self._source(chosen)
            torch.manual_seed(flags.seed)  # For the adapters.
            model = source.load()
            if is_new:
                with self._screen.status("Trying what the model's attention sees"):
                    chosen |= choices.layout(prepared.all, model, tokenizer)
            rows = prepared.rows(chosen["length"], chosen["isolation"] != isolation.PADDED, source.is_format_1)
            stack.callback(rows.close)
            writer = Writer(self._job, output, self._screen, source, tokenizer, prepared.encoder.closers)
            if flags.export is not None:
                writer.export(self._stored())
                return 0
            if is_new:
                chosen |= choices.recipe(rows)
                writer.check_disk(choices.shape, choices.fitting(chosen["batch_size"], chosen["length"]).host_bytes)
            resumes = not is_new and output.checkpoint.exists()
            module = self._module(model, rows, chosen, resumes)
            stop = stack.enter_context(contextlib.closing(StopRequest(self._screen.print)))
            if is_new:
                output.begin(self._job.given, chosen)
            keeper = self._train(module, chosen, stop, resumes, rows.example()[0], [*stops, *writer.closers])
            if keeper.step < module.recipe.steps:
                self._screen.print(
                    f"Stopped after step {keeper.step} of {module.recipe.steps}. Run the same command to resume, or "
                    "add --export for the model as it is."
                )
                return 130
            if self._is_first:
                waits = keeper.unsaved_seconds > finetuning_loop.WORTH_SAVING
                writer.finish(model.state_dict(keep_vars=True), stop, waits)
                self._show_sample(tokenizer, rows, keeper.sample)
        self._screen.print(f"Wrote the tuned model to {str(output.folder)!r}.")
        return 0

    def _hold(self, chosen: dict[str, Any], name: str, digest: str) -> None:
        """Refuse to resume with a model that has changed."""
        if chosen.setdefault(name, digest) != digest:
            raise ValueError(
                f"The {name} of {self._flags.model!r} changed after this run began. Undo that, or delete "
                f"{str(self._output.scratch)!r} to start afresh."
            )

    def _prepared(self, tokenizer: Any, stops: list[int], chosen: dict[str, Any]) -> Prepared:
        flags, is_format_1 = self._flags, chosen.get("is_format_1", False)
        began = datetime.fromisoformat(chosen["began"]) if "began" in chosen else datetime.now()
        special = flags.special_tokens or ("text" if is_format_1 else None)
        rules = Rules(began, stops, special, flags.raw_prompts, self._choices.most_length)
        encoder = (Format1Encoder if is_format_1 else Encoder)(tokenizer, rules)
        prepared = Prepared(self._job, encoder, self._output.scratch, self._screen)
        if max(each.highest for each in prepared.all) >= self._config.get_text_config().vocab_size:
            raise ValueError(f"The tokenizer of {flags.model!r} has tokens that its model lacks.")
        return prepared

    def _source(self, chosen: dict[str, Any]) -> models.Source:
        flags, files = self._flags, located(self._flags.model)
        adapters = flags.lora and models.Adapters(
            flags.lora, flags.lora_alpha, flags.lora_dropout or 0, flags.lora_targets
        )
        source = models.Source(flags.model, files, self._config, adapters, chosen.get("is_format_1", False))
        self._hold(chosen, "weights", source.fingerprint)
        self._choices.shape = dataclasses.replace(self._choices.shape, is_in_bf16=is_in_bf16(files))
        return source

    def _stored(self) -> dict[str, Any]:
        try:
            return checkpoint.load(self._output.checkpoint, may_write=False, map_location="cpu", weights_only=True)
        except RuntimeError as error:
            raise ValueError(f"{error} To start afresh, delete {str(self._output.scratch)!r}.") from None

    def _module(self, model: Any, rows: Rows, chosen: dict[str, Any], resumes: bool) -> FineTune:
        flags, batches = self._flags, self._choices.batches(rows, chosen["batch_size"])
        steps, in_a_step = self._choices.steps(batches), flags.accumulate * flags.devices
        if resumes and (reached := self._stored()["global_step"]) > steps:
            raise ValueError(f"The run is at step {reached}, and this command ends at {steps}. Ask for a longer one.")
        trainable = sum(each.numel() for each in model.parameters() if each.requires_grad)
        self._screen.print(
            f"{'Resuming' if resumes else 'Training'} {format_count(trainable)} parameters of "
            f"{format_count(self._choices.shape.parameters)} on {self._device.type}, with the {flags.preset} preset "
            f"and a rate of {chosen['lr']:g}.\n"
            f"Sequences of up to {chosen['length']:,} tokens: {len(rows.training):,} to train on, "
            f"{len(rows.held_out):,} held out, about {len(rows.training) / batches.in_an_epoch * in_a_step:,.0f} in "
            f"each step. Steps: {steps:,}. Epochs: {steps * in_a_step / batches.in_an_epoch:,.2f}."
        )
        if (matmul := self._choices.settings.matmul) != "native":
            count = sum(each.numel() for each in Choice.of(matmul, model, is_mixed=False).parameters())
            self._screen.print(
                f"The layers' large matrices, with {format_count(count)} parameters, are multiplied in {matmul}."
            )
        if not rows.layout.packs:
            self._screen.print("This model would carry one record into the next, so each has a sequence of its own.")
        own = {name: chosen[name] for name in ("lr", "warmup", "isolation")}
        decay = flags.weight_decay or 0
        return FineTune(
            model, batches, Recipe(steps, weight_decay=decay, accumulate=flags.accumulate, seed=flags.seed, **own)
        )

    def _train(
        self,
        module: FineTune,
        chosen: dict[str, Any],
        stop: StopRequest,
        resumes: bool,
        prompt: list[int],
        stops: list[int],
    ) -> finetuning_loop.Keeper:
        flags, output, steps = self._flags, self._output, module.recipe.steps
        between = flags.validate_every or max(steps // _VALIDATIONS, _FEWEST_STEPS_BETWEEN)
        run = hashlib.blake2s(f"{output.folder.resolve()} {chosen.get('began')}".encode(), digest_size=6).hexdigest()
        loggers = finetuning_loop.loggers(flags.report_to, output.folder, run)
        with contextlib.closing(Display(self._screen, steps, output.table if self._is_first else None)) as display:
            keeper = finetuning_loop.Keeper(
                display, loggers, stop, output.checkpoint, 60 * flags.save_every, between, prompt, stops
            )
            try:
                finetuning_loop.fit(
                    module,
                    keeper,
                    resumes=resumes,
                    config=dataclasses.asdict(self._choices.settings),
                    preparing=time.monotonic() - self._job.began,
                    accelerator=flags.accelerator,
                    devices=flags.devices,
                    precision=chosen["precision"],
                )
            except torch.OutOfMemoryError as error:
                cause = "".join(getattr(error, "__notes__", [])[:1]).removeprefix("megatrain: ").partition(". ")[0]
                said = f" ({cause})" if cause else ""
                raise MemoryError(f"The GPU ran out of memory{said}. Lower --batch-size or --length.") from None
        return keeper

    def _show_sample(self, tokenizer: Any, rows: Rows, sample: list[int] | str) -> None:
        if isinstance(sample, str) or not sample:
            self._screen.print(f"There is no sample reply: {sample or 'the run had ended before.'}")
            return
        prompt, wanted = rows.example()
        self._screen.print(f"A sample prompt: {tokenizer.decode(prompt)[-_SHOWN:]!r}")
        self._screen.print(f"The data has:    {tokenizer.decode(wanted)[:_SHOWN]!r}")
        self._screen.print(f"The model says:  {tokenizer.decode(sample)!r}")
