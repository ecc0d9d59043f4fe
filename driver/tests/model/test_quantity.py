import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aliquot.model import fields, quantity
from aliquot.model.errors import AliquotError


@pytest.mark.parametrize(
    ("text", "mib"),
    [
        ("10Gi", 10240),
        ("1.5Gi", 1536),
        ("1500Mi", 1500),
        ("2G", 1908),
        ("1000M", 954),
        ("1e9", 954),
        ("0.5", 1),
    ],
)
def test_a_size_is_rounded_up_to_mib(text, mib):
    assert quantity.to_mib(text) == mib


@pytest.mark.parametrize(
    "text", ["", "10GB", "10 Gi", "Gi", "1,5Gi", "10gi", "1e999", "\uff11Gi", "9" * 10_000]
)
def test_what_kubernetes_would_refuse_is_refused(text):
    with pytest.raises(AliquotError, match="write one like 10Gi"):
        quantity.parse(text)


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 1 << 30))
def test_a_formatted_size_reads_back(mib):
    assert quantity.to_mib(quantity.format_mib(mib)) == mib


@pytest.mark.parametrize("value", [10, "0.5", "10m", "-1Gi", True, None, ["1Gi"]])
def test_a_typed_size_needs_a_unit(value):
    with pytest.raises(AliquotError, match=r"^memoryLimit: .* such as 10Gi"):
        fields.size_mib(value, "memoryLimit")
