"""Bounds the expansion of YAML aliases, which is exponential in the size of the text."""

import yaml

MAX_ALIASED_NODES = 5000
_CHARACTERS_PER_NODE = 100  # a long scalar counts as several nodes


def check_alias_expansion(text: str | bytes) -> None:
    """Raise `yaml.YAMLError` if the aliases in `text` expand to more than `MAX_ALIASED_NODES` nodes."""
    anchor_sizes: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []  # the anchor, and `node_count` at the start
    node_count = aliased_count = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchor_sizes:
                raise yaml.YAMLError(f"the alias *{event.anchor} is undefined or recursive")
            node_count += anchor_sizes[event.anchor]
            aliased_count += anchor_sizes[event.anchor]
            if aliased_count > MAX_ALIASED_NODES:
                raise yaml.YAMLError(f"YAML aliases expand to more than {MAX_ALIASED_NODES} values")
        elif isinstance(event, yaml.ScalarEvent):
            anchor_sizes[event.anchor] = 1 + len(event.value) // _CHARACTERS_PER_NODE
            node_count += anchor_sizes[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, node_count))
            node_count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_count = open_collections.pop()
            anchor_sizes[anchor] = node_count - start_count
