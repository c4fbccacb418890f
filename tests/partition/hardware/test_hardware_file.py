import json

import pytest

from fxpipe.partition.hardware.devices import CATALOGUE
from fxpipe.partition.hardware.resolve import resolve_cluster

CARD = {
    "name": "card",
    "count": 2,
    "memory": "48GB",
    "flops": {"bf16": "362 TFLOP/s", "float32": 91e12},
    "bandwidth": "864 GB/s",
    "link": "25gb/s",
    "network": "100 Gb/s",
}
TEXT = json.dumps({"devices": [CARD, {"like": "a100", "memory": "40 GiB"}]}, indent=2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_describes_hardware_however_it_was_saved(tmp_path, encoding):
    path = tmp_path / "My Cluster, new.JSON"
    path.write_text(TEXT, encoding, newline="\r\n")
    card, same, other = resolve_cluster(str(path)).devices
    assert card == same
    assert (card.memory, card.bandwidth) == (48e9, 864e9)
    assert card.flops == {"bfloat16": 362e12, "float32": 91e12}
    assert (card.link.bandwidth, card.network.bandwidth) == (25e9, 12.5e9)
    assert (other.memory, other.flops) == (40 * 2**30, CATALOGUE["A100"].flops)
    assert resolve_cluster(path).hosts == (0, 0, 1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('Gb/s"', 'Gb/s",', r"not JSON .* line 1[34]"),
        ('"card"', "card", "line 4, column 15"),
        ('"card"', '"c\xe0rd"', "not UTF-8"),
        (TEXT, "", "empty"),
        (TEXT, "[]", "should be"),
        ('"devices"', '"version": 2, "devices"', "version 2"),
        ('"48GB"', "48", r"devices\[0\].memory: 48 needs to be a number with a unit"),
        ('"count": 2', '"count": -1', "not a whole number"),
        ('"count": 2', '"count": 65536', "the most is 65,536 in all"),
        ('"card"', "null", "None is no name"),
        ('"count"', '"cuont"', "'cuont', which is none of name, count"),
        ('"bf16"', '"b16"', "'b16' is none of"),
        ('"like": "a100",', "", "needs name, flops, bandwidth"),
    ],
)
def test_a_faulty_file_is_refused_with_the_cause(tmp_path, old, new, message):
    path = tmp_path / "cluster.json"
    path.write_text(TEXT.replace(old, new), "cp1252")
    with pytest.raises(ValueError, match=rf"cluster\.json .*{message}"):
        resolve_cluster(str(path))


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        ([{"like": "A100", "name": n} for n in range(8193)], "over 8,192 entries that differ"),
        ([{"like": "A100", "name": "x" * 2000}], "over 1,000 characters"),
        ([{"like": "A100", "memory": "1e99"}], "beyond any device"),
        ([{"like": "A100", "link": float("inf")}], "needs to be a number"),
        ([{"like": "A100", "bandwidth": -(10**12)}], "needs to be a number"),
    ],
)
def test_an_oversized_or_impossible_file_is_refused(tmp_path, devices, message):
    (tmp_path / "hardware.json").write_text(json.dumps({"devices": devices}))
    with pytest.raises(ValueError, match=message):
        resolve_cluster(tmp_path / "hardware.json")
