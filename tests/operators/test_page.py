import runpy
from pathlib import Path

from inloco.directml import OPERATOR_TYPES

TOOL = Path(__file__).parents[2] / "tools" / "operator_table.py"


def test_the_operator_page_is_current():
    tool = runpy.run_path(str(TOOL))
    page = tool["page"]()
    assert tool["PAGE"].read_text(encoding="utf-8") == page, "run python tools/operator_table.py"
    assert [name for name in OPERATOR_TYPES if f"`{name}`" not in page] == []
