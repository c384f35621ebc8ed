from dataclasses import replace

import pytest

from memsaver.machine.accelerators import Precision, accelerator_named
from memsaver.machine.costs import Kind, Target, Work, estimate
from memsaver.machine.splittable import Splittable
from tests.helpers.graphs import rich_graph

REPORTED_NAMES = {
    "Tesla T4": "T4",
    "Quadro RTX 4000": "T4",
    "Tesla P100-PCIE-16GB": "P100",
    "Tesla V100-SXM2-16GB": "V100",
    "NVIDIA A10G": "A10",
    "NVIDIA RTX A4000": "A10",
    "NVIDIA A100-SXM4-40GB": "A100",
    "NVIDIA L4": "L4",
    "NVIDIA L40S": "L40S",
    "NVIDIA RTX 2000 Ada Generation": "L40S",
    "NVIDIA GeForce RTX 3060 Laptop GPU": "RTX 3090",
    "NVIDIA GeForce RTX 4070 Ti": "RTX 4090",
    "NVIDIA GeForce RTX 5090": "RTX 5090",
    "NVIDIA H100 PCIe": "H100 PCIe",
    "NVIDIA H100 80GB HBM3": "H100",
    "NVIDIA GH200 480GB": "H200",
    "NVIDIA GB200": "B200",
    "AMD Instinct MI250X": "MI250X",
    "AMD Instinct MI300X VF": "MI300X",
    "TPU v4": "TPU v4",
    "TPU v5 lite": "TPU v5e",
    "TPU v5": "TPU v5p",
    "TPU v6 lite": "TPU v6e",
    "TPU7x": "TPU7x",
    "A card of next year": "A100",
    None: "H100",
}


def product_seconds(name, precision):
    target = Target(is_gpu=True, accelerator=accelerator_named(name))
    return estimate(Work(Kind.PRODUCT, 2**20, 10**14, precision), target).seconds


@pytest.mark.parametrize(("reported", "expected"), REPORTED_NAMES.items())
def test_a_device_is_priced_by_its_name_and_fewer_bits_never_cost_more(reported, expected):
    assert accelerator_named(reported).name == expected
    seconds = {precision: product_seconds(reported, precision) for precision in Precision}
    assert seconds[Precision.FLOAT64] >= seconds[Precision.FLOAT32]
    assert seconds[Precision.FLOAT32] >= seconds[Precision.FAST_FLOAT32]
    assert seconds[Precision.FAST_FLOAT32] >= seconds[Precision.BFLOAT16]
    assert seconds[Precision.FAST_FLOAT32] >= seconds[Precision.FLOAT16]
    assert seconds[Precision.FLOAT16] >= max(seconds[Precision.INT8], seconds[Precision.FLOAT8])


def test_a_card_without_tf32_or_bfloat16_multiplies_them_as_float32():
    formats = (Precision.FLOAT32, Precision.FAST_FLOAT32, Precision.BFLOAT16)
    assert len({product_seconds("Tesla T4", precision) for precision in formats}) == 1


def test_a_remembered_search_is_not_reused_at_another_cards_prices():
    def digests(name):
        target = Target(is_gpu=True, accelerator=accelerator_named(name))
        seconds = product_seconds(name, Precision.FLOAT16)
        priced = graph.with_nodes({1: replace(graph.nodes[1], seconds=seconds)})
        return priced.digest, Splittable(graph, {}, (), (), target).digest

    graph = rich_graph(0)
    assert set(digests("Tesla T4")).isdisjoint(digests("NVIDIA L4"))
