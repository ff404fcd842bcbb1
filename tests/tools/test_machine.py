"""Machine descriptions: their file, their units, and what is refused."""

import json

import pytest

from distgemm.schedules.cost import NVLINK, Link
from distgemm.tools import machine
from tests.ranks import ROOT

FIXTURE = ROOT / "tests" / "data" / "machine-version-1.json"


def test_version_1_opens_in_si_units():
    found = machine.load(FIXTURE)
    assert (found.name, found.sms, found.gpus_per_domain) == ("4 GPUs on PCIe", 114, 4)
    assert found.link == pytest.approx(Link(48.5e9, 8e-6, 40e9, 0.8e-6))
    assert found.network[:2] == pytest.approx((12.5e9, 30e-6))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_it_opens_as_windows_saves_it(tmp_path, encoding):
    text = FIXTURE.read_text().replace("on PCIe", "à Paris").replace("\n", "\r\n")
    (tmp_path / "m.json").write_bytes(text.encode(encoding))
    assert machine.load(tmp_path / "m.json").name == "4 GPUs à Paris"


@pytest.mark.parametrize("name", machine.BUILT_IN)
def test_a_built_in_machine_survives_saving(tmp_path, name):
    machine.save(machine.load(name.upper()), tmp_path / "m.json")
    assert machine.load(str(tmp_path / "m.json")) == machine.BUILT_IN[name]


def test_measurements_keep_their_values_and_assumptions_are_named():
    link, gpu = Link(3e11, 4e-6, 2e11, 1e-6), {"bf16_tflops": 612.345, "memory_bandwidth": 3e12}
    gpu["memory"] = 85 * 10**9
    measured = machine.from_measurements("mine", 4, link, sms=132, **gpu)
    assert measured.link == pytest.approx(link)
    assert (measured.bf16_tflops, measured.memory_gb_per_s) == (612.3, 3000)
    assert (measured.gpus_per_domain, measured.memory_gb) == (4, 85)
    alone = machine.from_measurements("mine", 1, None, sms=132, **gpu)
    assert alone.link == pytest.approx(NVLINK)
    assert "NVLink, and the network, are assumed" in alone.source


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "its version is 2"),
        ({"version": "1"}, 'its version is "1", and this release needs the number 1'),
        ({"link_gb_per_s": 370e9}, '"link_gb_per_s" must be a number from'),
        ({"link_latency_us": 5e-6}, '"link_latency_us" must be a number from'),
        ({"bf16_tflops": "fast"}, 'not "fast"'),
        ({"bf16_tflops": float("nan")}, "not NaN"),
        ({"memory_gb": 8e10}, '"memory_gb" must be a number from'),
        ({"sms": 1.5}, "whole number"),
        ({"sms": True}, "not true"),
        ({"backend": "cpu"}, '"backend" must be'),
        ({"name": " "}, "must not be empty"),
        ({"link_gbps": 1}, 'did you mean "link_gb_per_s"'),
        ({"sms": ...}, '"sms" is missing'),
    ],
)
def test_a_bad_description_is_refused_with_its_cause(tmp_path, change, cause):
    document = json.loads(FIXTURE.read_text()) | change
    path = tmp_path / "m.json"
    path.write_text(json.dumps({key: value for key, value in document.items() if value is not ...}))
    with pytest.raises(ValueError, match=cause) as refusal:
        machine.load(path)
    assert str(path) in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{\n"sms": 132 // each\n}', "line 2 .* at '// each.*no comments"),
        ('{"sms": 132,}', "trailing commas"),
        ("```json\n{}\n```", "at '```json"),
        ("", "where the file ends"),
    ],
)
def test_broken_json_is_refused_with_the_text_at_fault(tmp_path, text, cause):
    (tmp_path / "m.json").write_text(text)
    with pytest.raises(ValueError, match=cause):
        machine.load(tmp_path / "m.json")


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ValueError, match="neither a file nor one of h200, h100"):
        machine.load("h300")
