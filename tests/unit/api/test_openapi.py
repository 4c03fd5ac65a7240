from unittest.mock import MagicMock

from spacebox.api.native.app import create_app


def test_no_schema_name_holds_a_module_path():
    """Pydantic adds the path when two classes share a name, and a move then renames the schema."""
    names = create_app(MagicMock()).openapi()["components"]["schemas"].keys()
    assert {"CommandLimits", "OrganizationLimits"} <= names
    assert [name for name in names if "spacebox" in name or "__" in name] == []
