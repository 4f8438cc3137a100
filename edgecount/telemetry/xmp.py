"""A tokenizer of XMP packets that resolves namespaces and structures.

Cameras write malformed packets, with undeclared prefixes or binary values, which an XML parser would reject.
No entity or DTD is processed.
"""

import re
from collections.abc import Mapping

_TAG = re.compile(r"<(/?)([\w.-]+)(?::([\w.-]+))?([^<>]*)>([^<]*)")
_ATTRIBUTE = re.compile(r"""\s([\w.-]+):([\w.-]+)\s*=\s*["']([^"']*)""")
_COMMENT = re.compile(r"<!--.*?(?:-->|$)", re.DOTALL)
_SYNTAX_PREFIXES = ("rdf", "x", "xml", "xmlns")
_MAX_DEPTH = 16


def parse_xmp(packet: bytes | str, namespaces: Mapping[str, str]) -> dict[str, str]:
    """Return the properties, whether they are attributes or elements. Of an array, only the first item is returned.

    Args:
        namespaces: The canonical prefix by namespace URI, without its scheme and trailing slash. For a URI that is
            undeclared or not listed, the packet's prefix is looked up here instead, and is otherwise retained.

    Returns:
        The values by `prefix:Name`, or `prefix:Structure/Field` for a field of a structure.
    """
    text = _COMMENT.sub("", packet.decode(errors="replace") if isinstance(packet, bytes) else packet)
    properties: dict[str, str] = {}
    prefixes: dict[str, str] = {}
    paths = [""]  # the property path of each open element

    def get_path(prefix: str, name: str, parent_path: str) -> str:
        if parent_path:
            return f"{parent_path}/{name}"
        return f"{prefixes.get(prefix) or namespaces.get(prefix, prefix)}:{name}"

    for closing_slash, prefix, name, attribute_text, content in _TAG.findall(text):
        if closing_slash:
            del paths[max(1, len(paths) - 1) :]
            continue
        attributes = _ATTRIBUTE.findall(attribute_text)
        for _, declared_prefix, uri in (attribute for attribute in attributes if attribute[0] == "xmlns"):
            prefixes[declared_prefix] = namespaces.get(uri.partition("://")[2].rstrip("/"), "")
        is_property = name and prefix not in _SYNTAX_PREFIXES and prefixes.get(prefix) != "rdf"
        path = get_path(prefix, name, paths[-1]) if is_property else paths[-1]
        for attribute_prefix, attribute_name, value in attributes:
            if attribute_prefix not in _SYNTAX_PREFIXES and (value := value.strip()):
                properties.setdefault(get_path(attribute_prefix, attribute_name, path), value)
        if not attribute_text.endswith("/"):
            if len(paths) > _MAX_DEPTH:
                break
            paths.append(path)
            if path and (content := content.strip()):
                properties.setdefault(path, content)
    return properties
