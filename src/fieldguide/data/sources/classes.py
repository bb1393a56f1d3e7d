"""Map labels, as the data spells them, to the names and the order of the classes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping

from fieldguide.data.config import DataConfig
from fieldguide.data.sources.manifest import ManifestBuilder
from fieldguide.data.sources.names import (
    format_names,
    get_natural_sort_key,
    normalize_name,
    normalize_unicode,
    normalize_whitespace,
)
from fieldguide.errors import UserError, suggest_name


def resolve_class_names(
    counts: Counter[str], config: DataConfig, builder: ManifestBuilder, *, complete: bool
) -> dict[str, str]:
    """Return the class of each label, in the order of the classes.

    Args:
        counts: The number of samples of each label.
        config: Gives `classes` and `display_names`.
        builder: Receives the findings.
        complete: Whether the data must have every class that `config` names.
    """
    pairs = config.display_names.items()
    display_names = {normalize_whitespace(key): normalize_whitespace(name) for key, name in pairs}
    order = [normalize_whitespace(name) for name in config.classes or ()]
    class_indices = {name: index for index, name in enumerate(order)}
    match_display, match_class = _create_matcher(display_names), _create_matcher(class_indices)
    names, indices, unconfigured = {}, {}, {}
    for label in sorted(counts, key=get_natural_sort_key):
        key = match_display(label)
        name = normalize_whitespace(label) if key is None else display_names[key]
        entry = match_class(name) or match_class(label)
        if order and entry is None:
            problem = f"The data has a class '{name}' that data.classes lacks."
            raise UserError(problem + suggest_name(name, order), "List every class, or none.")
        names[label] = entry if entry and normalize_name(entry) == normalize_name(name) else name
        indices[label] = class_indices[entry] if entry else 0
        if key is None and entry is None:
            unconfigured[label] = counts[label]
    names |= _choose_common_spellings(unconfigured)

    used = set(indices.values())
    if complete and (absent := [name for index, name in enumerate(order) if index not in used]):
        raise UserError(
            f"data.classes has {format_names(absent)} too many: the data's classes are "
            f"{format_names(dict.fromkeys(names.values()))}. List each of them once."
        )
    if complete and (unused := sorted(set(display_names) - set(map(match_display, counts)))):
        builder.add_finding(f"No image has the label {format_names(unused)} of data.display_names.")
    spellings = defaultdict(set)
    for label, name in names.items():
        spellings[name].add(normalize_unicode(label))
    for name, labels in spellings.items():
        if len(labels) > 1:
            builder.add_finding(f"{format_names(sorted(labels))} are merged into class '{name}'.")
    return {label: names[label] for label in sorted(names, key=indices.__getitem__)}


def _create_matcher(names: Collection[str]) -> Callable[[str], str | None]:
    """Return a lookup in `names`, which ignores letter case unless there is an exact match."""
    by_key = {normalize_name(name): name for name in names}

    def match_label(label: str) -> str | None:
        exact = normalize_whitespace(label)
        return exact if exact in names else by_key.get(normalize_name(label))

    return match_label


def _choose_common_spellings(counts: Mapping[str, int]) -> dict[str, str]:
    variants: dict[str, Counter[str]] = defaultdict(Counter)
    for label, count in counts.items():
        variants[normalize_name(label)][normalize_whitespace(label)] += count
    for key, spellings in variants.items():
        # In letters and genotypes, such as `Aa` and `aa`, the case distinguishes the classes.
        if len(spellings) > 1 and len(key) <= 2:
            raise UserError(
                f"The labels {format_names(spellings)} differ only in letter case. List all "
                "classes in data.classes=[...]: each spelling to separate them, or one to merge."
            )
    return {label: variants[normalize_name(label)].most_common(1)[0][0] for label in counts}
