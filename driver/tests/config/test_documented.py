"""The manual has every setting, and its examples are valid."""

import re
from pathlib import Path

import pytest
import yaml

from aliquot.config import file, schema
from aliquot.config.node import NodeConfig

REPOSITORY = Path(__file__).parents[3]
MANUAL = (REPOSITORY / "docs/configuration.md").read_text()


def table(text, heading):
    """The first two cells of each row in that section."""
    section = text.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return dict(re.findall(r"^\| (`.*?`) \|(.*?)\|", section, re.MULTILINE))


def test_each_setting_is_listed_with_its_real_default():
    defaults = {key.strip("`"): cell.strip() for key, cell in table(MANUAL, "Settings").items()}
    stated = "".join(f"{key}: {cell.strip('`')}\n" for key, cell in defaults.items() if cell.startswith("`"))

    assert list(defaults) == [*schema.KEYS, "overrides"]
    assert "maxShares" in stated
    assert file.parse(stated.encode(), {}) == NodeConfig()


@pytest.mark.parametrize(
    "example", re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL), ids=lambda text: text[:8]
)
def test_the_examples_are_valid(example):
    assert file.parse(example.encode(), {}) != NodeConfig()


def test_each_chart_value_is_listed():
    listed = re.findall(r"\w+", " ".join(table((REPOSITORY / "docs/install.md").read_text(), "Chart values")))

    assert sorted(listed) == sorted(yaml.safe_load((REPOSITORY / "manifests/chart/values.yaml").read_text()))
