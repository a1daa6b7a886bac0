"""The devices that ``plan`` knows by name."""

import dataclasses
import difflib
import functools
import re
from dataclasses import dataclass
from typing import Any

_GIB = 2**30


@dataclass(frozen=True)
class Card:
    """Rates are per second, and all but ``flops`` are bytes."""

    name: str
    memory: int | None
    """None if it is the host's."""
    flops: float
    bandwidth: float
    link: float
    ram: float
    """Of the host that it usually sits in."""
    fabric: float | None = None
    precision: str = "bf16-mixed"
    accelerator: str = "cuda"
    is_integrated: bool = False
    """Whether its memory comes out of the RAM."""
    efficiency: float = 1.0
    """The share of ``flops`` that large products reach."""
    fp8: float | None = None
    int8: float | None = None
    """These two are how many times ``flops`` it has in that format, if it has it."""

    def gain(self, matmul: str) -> float:
        gains = {"native": 1.0, "fp8": self.fp8, "int8": self.int8}
        if (gain := gains[matmul]) is None:
            advice = "It has int8: use that" if self.int8 else "Leave matmul out"
            raise ValueError(f"{self.name} has no {matmul} products that megatrain can use. {advice}.")
        return gain


_DESKTOP, _SERVER = 50e9, 200e9
_PCIE3, _PCIE4, _PCIE5 = 12e9, 25e9, 50e9
"""On 16 lanes."""
_EFFICIENCY = 0.87
"""What an A100's best product reaches, in Stas Bekman's table of achievable FLOPS (stas00/ml-engineering)."""


def _card(name: str, gib: int, tflops: float, gb_a_second: int, link: float, **more: Any) -> Card:
    """With its maker's figures. The rate is for dense 16-bit products that are summed in fp32."""
    more.setdefault("ram", 80e9 if link == _PCIE5 else _DESKTOP)
    more.setdefault("efficiency", _EFFICIENCY)
    return Card(name, gib * _GIB, tflops * 1e12, gb_a_second * 1e9, link, **more)


_old = functools.partial(_card, precision="16-mixed")
_served = functools.partial(_card, ram=_SERVER)
_sustained = functools.partial(_served, efficiency=1.0, fp8=2, int8=2)
# A GeForce sums in fp32 at half its rate, which does not hold for integers.
_geforce_20, _geforce_30 = functools.partial(_old, int8=4), functools.partial(_card, int8=4)
_geforce_40 = functools.partial(_geforce_30, fp8=2)
CARDS = (
    _old("T4", 15, 65, 320, _PCIE3, int8=2),
    _old("V100", 16, 112, 900, _PCIE3),
    _geforce_20("RTX 2060", 6, 25.8, 336, _PCIE3),
    _geforce_20("RTX 2060 Super", 8, 28.7, 448, _PCIE3),
    _geforce_20("RTX 2070", 8, 29.9, 448, _PCIE3),
    _geforce_20("RTX 2070 Super", 8, 36.2, 448, _PCIE3),
    _geforce_20("RTX 2080", 8, 40.3, 448, _PCIE3),
    _geforce_20("RTX 2080 Super", 8, 44.6, 496, _PCIE3),
    _geforce_20("RTX 2080 Ti", 11, 53.8, 616, _PCIE3),
    _old("Titan RTX", 24, 130, 672, _PCIE3, int8=2),
    _geforce_30("RTX 3050", 8, 18.2, 224, _PCIE4 / 2),
    _geforce_30("RTX 3060", 12, 25.5, 360, _PCIE4),
    _geforce_30("RTX 3060 Ti", 8, 32.4, 448, _PCIE4),
    _geforce_30("RTX 3070", 8, 40.6, 448, _PCIE4),
    _geforce_30("RTX 3070 Ti", 8, 43.5, 608, _PCIE4),
    _geforce_30("RTX 3080", 10, 59.5, 760, _PCIE4),
    _geforce_30("RTX 3080 Ti", 12, 68.2, 912, _PCIE4),
    _geforce_30("RTX 3090", 24, 71, 936, _PCIE4),
    _geforce_30("RTX 3090 Ti", 24, 80, 1008, _PCIE4),
    _geforce_40("RTX 4060", 8, 30.2, 272, _PCIE4 / 2),
    _geforce_40("RTX 4060 Ti", 8, 44.1, 288, _PCIE4 / 2),
    _geforce_40("RTX 4070", 12, 58.3, 504, _PCIE4),
    _geforce_40("RTX 4070 Super", 12, 71, 504, _PCIE4),
    _geforce_40("RTX 4070 Ti", 12, 80.2, 504, _PCIE4),
    _geforce_40("RTX 4070 Ti Super", 16, 88.2, 672, _PCIE4),
    _geforce_40("RTX 4080", 16, 97.5, 717, _PCIE4),
    _geforce_40("RTX 4080 Super", 16, 104.4, 736, _PCIE4),
    _geforce_40("RTX 4090", 24, 165, 1008, _PCIE4),
    _geforce_40("RTX 5060", 8, 38.4, 448, _PCIE5 / 2),
    _geforce_40("RTX 5060 Ti", 16, 47.4, 448, _PCIE5 / 2),
    _geforce_40("RTX 5070", 12, 61.7, 672, _PCIE5),
    _geforce_40("RTX 5070 Ti", 16, 87.9, 896, _PCIE5),
    _geforce_40("RTX 5080", 16, 112.6, 960, _PCIE5),
    _geforce_40("RTX 5090", 32, 209.5, 1792, _PCIE5),
    _card("RTX A4000", 16, 76.7, 448, _PCIE4, int8=2),
    _card("RTX A5000", 24, 111.1, 768, _PCIE4, int8=2),
    _card("RTX A6000", 48, 154.8, 768, _PCIE4, int8=2),
    _card("RTX 6000 Ada", 48, 364, 960, _PCIE4, fp8=2, int8=2),
    _card("RTX PRO 6000", 96, 504, 1792, _PCIE5, fp8=2, int8=2),
    _served("A10", 22, 125, 600, _PCIE4, int8=2),
    _served("A10G", 22, 70, 600, _PCIE4, int8=2),
    _served("A40", 45, 149.7, 696, _PCIE4, int8=2),
    _served("L4", 22, 121, 300, _PCIE4, fp8=2, int8=2),
    _served("L40", 45, 181, 864, _PCIE4, fp8=2, int8=2),
    _served("L40S", 45, 362, 864, _PCIE4, fp8=2, int8=2),
    _served("A100", 80, 312, 2039, _PCIE4, fabric=300e9, int8=2),
    # Hopper and later at the four fifths of their peak that they sustain.
    _sustained("H100", 80, 795, 3350, 55e9, fabric=450e9),
    _sustained("H200", 140, 795, 4800, 55e9, fabric=450e9),
    _sustained("GH200", 96, 795, 4000, 360e9, fabric=450e9, ram=400e9),
    _sustained("B200", 178, 1800, 7700, 55e9, fabric=900e9),
    _old("RX 6800 XT", 16, 41.5, 512, _PCIE4),
    _old("RX 6900 XT", 16, 46.1, 512, _PCIE4),
    _card("RX 7800 XT", 16, 74.6, 624, _PCIE4, int8=1),
    _card("RX 7900 XT", 20, 103, 800, _PCIE4, int8=1),
    _card("RX 7900 XTX", 24, 123, 960, _PCIE4, int8=1),
    _card("RX 9060 XT", 16, 103, 320, _PCIE5, fp8=2, int8=2),
    _card("RX 9070", 16, 145, 640, _PCIE5, fp8=2, int8=2),
    _card("RX 9070 XT", 16, 195, 640, _PCIE5, fp8=2, int8=2),
    _card("W7900", 48, 123, 864, _PCIE4, int8=1),
    _card("R9700", 32, 191, 640, _PCIE5, fp8=2, int8=2),
    _served("MI210", 64, 181, 1638, _PCIE4, int8=1),
    _served("MI300X", 192, 1307, 5300, 55e9, fabric=448e9, int8=2),
    # Round figures for a Max chip.
    Card("Mac", None, 14e12, 400e9, float("inf"), 400e9, precision="32-true", accelerator="mps"),
)
_MEMORY = re.compile(r"\b(\d{1,3}) ?gi?b\b")
_BYTES_FOR_A_FLOP = 0.008
"""Of memory bandwidth, in a card that is known only by its rate."""


def _key(name: str) -> str:
    makers = (
        r"nvidia|geforce|tesla|amd|radeon|instinct|generation|(?<!titan )rtx|rx|pro(?! ?6)|\bai\b|sxm\d?|pcie|hbm\de?"
    )
    return re.sub(rf"{makers}|[\s_-]", "", name.lower())


def card_of(name: str | None, tflops: float | None, memory: int | None) -> Card | None:
    """By its name, as its driver gives it or shorter, or by its figures. A size in the name is its memory's."""
    if tflops is not None and not (isinstance(tflops, int | float) and 0.01 <= tflops <= 10**6):
        raise ValueError(f"tflops must be a number such as 165, but got {tflops!r}.")
    if name is None and tflops is None:
        return None
    cards, words = {_key(card.name): card for card in CARDS}, str(name).lower().replace("-", " ")
    if (card := cards.get(key := _key(_MEMORY.sub("", words)))) is not None:
        size = int(match[1]) * _GIB if card.memory and (match := _MEMORY.search(words)) else card.memory
        return dataclasses.replace(card, memory=size, flops=1e12 * tflops if tflops else card.flops)
    if tflops is None or memory is None:
        close = difflib.get_close_matches(key, cards, n=3)
        hint = f" Did you mean {' or '.join(repr(cards[each].name) for each in close)}?" if close and name else ""
        raise ValueError(
            f"Unknown GPU{f' {name!r}' if name else ''}.{hint} Give any other by --tflops and --device-memory. "
            "Without a GPU, this machine is measured."
        )
    return Card(
        name or "a GPU",
        memory,
        1e12 * tflops,
        1e12 * tflops * _BYTES_FOR_A_FLOP,
        _PCIE4,
        _DESKTOP,
        efficiency=_EFFICIENCY,
        fp8=2,
        int8=2,
    )


def usual_ram_bandwidth(card: Card, devices: int) -> float:
    """More than two cards sit in a server, and more than four in one with two sockets."""
    return card.ram if devices <= 2 else max(card.ram, _SERVER * (1 + (devices > 4)))
