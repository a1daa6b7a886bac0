import json
import random

import pytest
import transformers as T

from lightning_megatrain import plan
from lightning_megatrain.cli.main import main
from lightning_megatrain.estimates.cards import CARDS, card_of

ROOMY = dict(gpu="4090", host_memory="4TB")
SMALL = dict(hidden_size=256, intermediate_size=512, num_hidden_layers=3, num_attention_heads=4, vocab_size=2000)


@pytest.mark.parametrize(
    "gpus, sizes",
    [
        (1, {"exact": 14.08, "muon": 10.09, "8bit": 6.19, "lean": 2.8}),
        (4, {"exact": 16.1, "muon": 12.32, "8bit": 6.2, "lean": 2.79}),
    ],
)
def test_ram_grows_by_the_measured_bytes_for_each_parameter(gpus, sizes):
    job = dict(batch_size=1, length=8, gpus=gpus, **ROOMY)
    small, large = (plan(T.LlamaConfig(num_hidden_layers=depth), **job) for depth in (4, 8))
    added = large.parameters - small.parameters
    for preset, measured in sizes.items():
        assert (large.presets[preset].host_bytes - small.presets[preset].host_bytes) / added == pytest.approx(
            measured, rel=0.06
        )


def test_the_first_preset_that_fits_is_recommended_and_its_line_runs():
    import lightning as L

    from lightning_megatrain import MegaTrainStrategy

    for memory, lora, preset, fits in [
        ("64GB", None, "exact", True),
        ("20GB", None, "8bit", True),
        ("4.4GB", 8, "lean", True),
        ("3GB", None, "lean", False),
    ]:
        report = plan(params="2B", gpu="RTX 3080", host_memory=memory, lora=lora, accumulate=1, batch_size=1)
        assert (report.preset, report.fits) == (preset, fits) and report.fits == (
            report.host_bytes <= report.host_memory
        )
        trainer = eval(report.trainer, dict(Trainer=L.Trainer, MegaTrainStrategy=MegaTrainStrategy))
        assert (trainer.strategy.config.state == "native") == (preset == "exact")
        assert trainer.strategy.config.frozen_weights == ("int4" if lora else "native")


def test_speed_stays_under_the_ceiling_and_a_small_batch_is_bound_by_the_link():
    large, small = (
        plan(
            params="3B", batch_size=size, length=512, accumulate=16, device_memory="3GB" if size == 1 else None, **ROOMY
        )
        for size in (32, 1)
    )
    exact = large.presets["exact"]
    assert 0.5 < large.tokens_per_second * 8 * 3e9 / 165e12 < 1.1 and exact.bottleneck == "compute"
    assert exact.hiding_tokens == pytest.approx(0.87 * 165e12 / 25e9, rel=0.05)
    assert (
        small.presets["exact"].bottleneck in ("link", "RAM") and small.tokens_per_second < large.tokens_per_second / 3
    )
    assert large.seconds == pytest.approx(1e8 / large.tokens_per_second)


def test_compile_is_faster_and_in_the_line_and_products_run_below_the_peak():
    job = dict(params="3B", batch_size=8, accumulate=16, **ROOMY)
    eager, compiled, ideal = plan(**job), plan(**job, compile=True), plan(**job, compile=True, efficiency=1)
    assert 1.1 < compiled.tokens_per_second / eager.tokens_per_second < 1.4 and "compile=True" in compiled.trainer
    assert 0.87 < compiled.tokens_per_second / ideal.tokens_per_second < 0.93


@pytest.mark.parametrize(
    "config",
    [
        T.LlamaConfig(intermediate_size=14336, num_key_value_heads=8, vocab_size=128256),
        T.Qwen3Config(intermediate_size=12288, num_hidden_layers=36, num_key_value_heads=8),
    ],
    ids=["Llama 3", "Qwen3"],
)
def test_8b_fits_a_desktop_at_8k_tokens_with_inputs_on_the_card(config):
    job = dict(gpu="3080", batch_size=4, length=2048, accumulate=8)
    short, ample = (plan(config, host_memory=size, **job).presets["lean"] for size in ("29GiB", "31.5GiB"))
    assert short.fits and short.host_bytes <= 29 * 2**30 < ample.host_bytes


def test_a_batch_is_chosen_that_fits_and_one_that_cannot_is_reported():
    assert 1 <= plan(params="3B", device_memory="3GB", **ROOMY).presets["exact"].batch_size < 8
    assert plan(params="3B", batch_size=512, **ROOMY).presets["exact"].lacks == "GPU"


def test_experts_count_for_memory_and_only_the_active_ones_for_time():
    report = plan(T.MixtralConfig(), batch_size=1, **ROOMY)
    assert (report.parameters, report.active_parameters) == (46_702_792_704, 12_879_925_248)  # As Mistral says.
    assert report.presets["exact"].hiding_tokens > 3 * 165e12 / 25e9
    sized = plan(params="4B", active_params="1B", **ROOMY)
    assert (sized.parameters, sized.active_parameters) == (pytest.approx(4e9, rel=0.1), pytest.approx(1e9, rel=0.01))
    dense = plan(params="4B", **ROOMY)
    assert sized.tokens_per_second > 1.5 * dense.tokens_per_second and sized.host_bytes > 0.85 * dense.host_bytes


def test_more_gpus_share_the_ram_and_a_slow_network_holds_machines_back():
    one, eight = (plan(params="8B", gpu="h200", gpus=count, host_memory="1TB", accumulate=4) for count in (1, 8))
    assert eight.host_bytes < 1.6 * one.host_bytes and 4 < eight.tokens_per_second / one.tokens_per_second < 9.5
    assert plan(params="1B", gpu="h200", machines=2, network="125MB").presets["exact"].bottleneck == "network"


@pytest.mark.parametrize("seed", range(3))
def test_any_size_gives_a_model_of_that_size(seed):
    count = int(10 ** random.Random(seed).uniform(6, 9.5))
    assert plan(params=count, gpu="mac").parameters == pytest.approx(count, rel=0.01)


@pytest.mark.parametrize(
    "config", [T.GPT2Config, T.T5Config, T.BertConfig, T.MambaConfig], ids=lambda kind: kind.__name__
)
def test_other_architectures(config):
    report = plan(config(), **ROOMY)
    assert report.fits and report.tokens_per_second > 0 and report.host_bytes > 14 * report.parameters


def test_the_command_reads_a_folder_or_a_config_and_measures_this_machine(tmp_path, capsys):
    (config := T.LlamaConfig(**SMALL)).save_pretrained(tmp_path)
    (tmp_path / "saved.JSON").write_text(config.to_json_string(), encoding="utf-16", newline="\r\n")
    reports = []
    for path in (tmp_path, tmp_path / "saved.JSON"):
        assert main(["plan", "--model", str(path), "--host-memory", "8 GiB", "--tokens", "1B", "--json"]) == 0
        reports.append(json.loads(capsys.readouterr().out) | {"model": None})
    assert reports[0] == reports[1] and reports[0]["is_measured"]
    best = reports[0]["presets"]["exact"]
    assert all(
        reports[0][key] == best[key] for key in ("fits", "tokens_per_second", "seconds", "host_bytes", "device_bytes")
    )
    assert main(["plan", "--model", str(tmp_path)]) == 0
    assert "estimates" in (printed := capsys.readouterr().out) and printed.splitlines()[-3].startswith("Trainer(")
    assert printed.splitlines()[-1].startswith(f"megatrain finetune --model {tmp_path} ")


@pytest.mark.parametrize(
    "name, card, gib",
    [
        ("Tesla T4", "T4", 15),
        ("NVIDIA GeForce RTX 2080 Ti", "RTX 2080 Ti", 11),
        ("4060ti 16GB", "RTX 4060 Ti", 16),
        ("NVIDIA A100-PCIE-40GB", "A100", 40),
        ("NVIDIA H100 80GB HBM3", "H100", 80),
        ("AMD Radeon RX 7900 XTX", "RX 7900 XTX", 24),
        ("mi300x", "MI300X", 192),
    ],
)
def test_a_card_is_known_by_its_drivers_name(name, card, gib):
    assert ((found := card_of(name, None, None)).name, found.memory) == (card, gib * 2**30)


def test_every_card_has_its_own_name_and_any_other_its_figures():
    assert [card_of(card.name, None, None) for card in CARDS] == list(CARDS)
    figures = dict(tflops=165, device_memory="24GiB", gpu_bandwidth="1008GB", link="25GB", host_memory="4TB")
    assert plan(params="1B", gpu="Mine", **figures).presets == plan(params="1B", **ROOMY).presets


def test_frozen_weights_from_bf16_take_half_and_only_what_finetune_takes_gets_its_command():
    wide, narrow = (plan(T.LlamaConfig(dtype=dtype), lora=8, **ROOMY) for dtype in ("float32", "bfloat16"))
    assert 'frozen_weights="bf16"' in narrow.trainer and "frozen" not in wide.trainer
    assert narrow.presets["exact"].host_bytes < wide.presets["exact"].host_bytes - 1.9 * wide.parameters
    assert "--lora 8" in wide.finetune and plan(T.BertConfig(), **ROOMY).finetune is None


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--params 7B --gpu 4091", "Did you mean 'RTX 4090'"),
        ("--params 7B --tflops 50", "--device-memory"),
        ("--params 7B --gpu 4090 --efficiency 120%", "efficiency must be"),
        ("--params 7", "from 100K"),
        ("--params 900T", "to 10T"),
        ("--params 1B --active-params 2B", "no more than all"),
        ("--params 1B --host-memory 64", "with its unit"),
        ("--params 1B --gpus 1M", "gpus must be"),
        ("--params 1B --gpu mac --gpus 2", "the host's memory"),
        ("--model ./no/such/folder", "no folder here"),
        ("--model README.md", "Cannot read the model"),
    ],
)
def test_a_mistake_gives_one_line(flags, message, capsys):
    assert main(["plan", *flags.split()]) == 2
    assert message in (printed := capsys.readouterr().err) and printed.count("\n") == 1


def test_the_longest_sequence_fits_and_a_longer_one_does_not():
    machine = dict(params="1B", gpu="3080", host_memory="64GiB", batch_size=1)
    longest = plan(**machine).longest
    assert longest > 64 * 1024
    assert [plan(**machine, length=longest + more).presets["exact"].fits for more in (0, 1024)] == [True, False]


def test_8_bit_products_go_by_the_cards_rates_and_the_ram():
    job = dict(params="8B", host_memory="500GB", accumulate=16, batch_size=8, compile=True)

    def gain(gpu, matmul):
        return plan(gpu=gpu, matmul=matmul, **job).tokens_per_second / plan(gpu=gpu, **job).tokens_per_second

    assert 1.2 < gain("4090", "fp8") < 2 < gain("3090", "int8") < 4
    report = plan(gpu="4090", matmul="FP8", **job)
    assert 'matmul="fp8"' in report.trainer and "--matmul fp8" in report.finetune
    native, tight = (
        plan(gpu="4090", matmul=each, **job | dict(host_memory="34GB", batch_size=4)) for each in ("native", "fp8")
    )
    assert native.fits and tight.fits
    with pytest.raises(ValueError, match=r"RTX 3080 has no fp8 products.*It has int8"):
        plan(gpu="3080", matmul="fp8", **job)
