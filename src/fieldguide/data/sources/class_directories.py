"""Labels and splits from the names of directories."""

from collections.abc import Iterable

from fieldguide.data.config import Split
from fieldguide.data.sources.listing import DirectoryNode
from fieldguide.data.sources.manifest import ManifestBuilder, Sample
from fieldguide.data.sources.names import (
    find_split_names,
    format_names,
    normalize_group_id,
    normalize_name,
    parse_split_name,
)
from fieldguide.errors import UserError

_UNLABELED_NAMES = {
    *("unlabeled", "unlabelled", "unsorted", "inference", "pred", "predict", "prediction"),
    *("predictions", "seg_pred", "single_prediction", "to_predict"),
}
_NO_CLASS = "not inside a class directory"
_MIN_NUMBERED_DIRECTORIES = 5


class ClassDirectoryReader(ManifestBuilder):
    """Reads the samples of a tree of class directories, with or without splits.

    Args:
        root: The listing of the data directory.
        declared: Names of directories that are classes, even if they resemble splits.

    Raises:
        UserError: If the layout is ambiguous.
    """

    def __init__(self, root: DirectoryNode, declared: Iterable[str]) -> None:
        super().__init__()
        self._declared = set(map(normalize_name, declared))
        root = self._skip_wrappers(root, self._declared)
        children = self._select_labeled(root)
        names = find_split_names(c.name for c in children if c.key not in self._declared)
        splits, others = [], []
        for child in children:
            split = names.get(child.name)
            if split and child.branches:
                splits.append((split, child))
            elif not split or (split == "train" and len(names) == 1 and len(children) > 1):
                others.append(child)  # `train` is a class beside `bus` and `car`.
            else:
                self._exclude_unlabeled(child)

        if any(split == "train" for split, _ in splits) or len(splits) > 1:
            if others and len(names) == 1:
                raise UserError(
                    f"Is '{splits[0][1].prefix}' a split or a class? Its siblings are "
                    f"{format_names(child.name for child in others)}. Keep only the directories "
                    "train, val and test there, or list the classes in data.classes=[...]."
                )
            for child in others:
                self.exclude_images(child.all_images, "not inside a train, val or test directory")
        else:
            self._read_classes(others, "train" if splits else None)
        for split, child in sorted(splits, key=lambda pair: pair[0] != "train"):
            self._read_split(child, split)
        self._report_empty_children(root)

    def _skip_wrappers(self, directory: DirectoryNode, classes: set[str]) -> DirectoryNode:
        """Descend through directories that only wrap the data, possibly beside a preview image."""
        inner = directory.branches
        if len(inner) > 1:
            # The one directory that contains splits is the data, and its siblings hold figures.
            inner = [child for child in inner if _find_splits(child)]
            if _find_splits(directory) or not all(map(_has_labeled_train_split, inner)):
                return directory
        if len(inner) != 1 or inner[0].key in classes:
            return directory
        if len(inner[0].images) * 2 >= len(inner[0].all_images):
            return directory
        outside = [image for image in directory.all_images if not image.startswith(inner[0].prefix)]
        self.exclude_images(outside, _NO_CLASS)
        return self._skip_wrappers(inner[0], classes)

    def _read_split(self, directory: DirectoryNode, split: Split) -> None:
        known = set(map(normalize_name, {sample.label for sample in self.samples}))
        directory = self._skip_wrappers(directory, self._declared | known)
        children = directory.branches
        is_known = any(child.key in known for child in children) or self._are_groups(children)
        if split == "train" or not known or is_known:
            self._read_classes(self._select_labeled(directory), split)
            self._report_empty_children(directory)
        elif len(children) <= 1:
            self._exclude_unlabeled(directory)
        else:
            raise UserError(
                f"The directories in '{directory.prefix}' "
                f"({format_names(child.name for child in children)}) match none of the training "
                f"classes ({format_names(sorted(known))}). Use the same names in every split."
            )

    def _are_groups(self, directories: list[DirectoryNode]) -> bool:
        """Return whether the declared classes are the children of `directories`, and not those."""
        inner = {child.key for parent in directories for child in parent.branches}
        outer = {directory.key for directory in directories}
        return bool(inner) and inner <= self._declared and not outer <= self._declared

    def _read_classes(self, directories: list[DirectoryNode], split: Split | None) -> None:
        if self._are_groups(directories):
            for parent in directories:
                self.exclude_images(parent.images, _NO_CLASS)
                group = normalize_group_id(parent.key)
                for child in parent.branches:
                    self.samples += [Sample(i, child.name, split, group) for i in child.all_images]
            return
        if not self._declared:
            _check_ambiguous_nesting(directories)
        # A stray `test` directory in a minority of the classes is not the test split.
        split_count = 0 if split else sum(bool(_find_splits(d)) for d in directories)
        has_splits = split_count * 2 > len(directories)
        nested = [d for d in directories if not d.images and len(d.branches) > 1]
        if nested and not has_splits and split in (None, "train"):
            inner = format_names((child.name for child in nested[0].branches), 3)
            self.add_finding(
                f"'{nested[0].name}' is one class, with its subdirectories {inner}. "
                "If those are the classes, give their parent directory, or a label file."
            )
        keys = {directory.key for directory in directories}
        for directory in directories:
            repeated = keys & {child.key for child in directory.branches} - {directory.key}
            if not directory.images and len(repeated) > 1:
                self.exclude_images(directory.all_images, "in a directory that repeats the classes")
                continue
            inner_splits = _find_splits(directory) if has_splits else {}
            self.samples += [Sample(image, directory.name, split) for image in directory.images]
            for child in directory.branches:
                child_split = inner_splits.get(child.name, split)
                self.samples += [Sample(i, directory.name, child_split) for i in child.all_images]

    def _select_labeled(self, directory: DirectoryNode) -> list[DirectoryNode]:
        """Return the children that may have labels, and exclude all other images."""
        self.exclude_images(directory.images, _NO_CLASS)
        unlabeled_names = _UNLABELED_NAMES - self._declared
        for child in directory.branches:
            if child.key in unlabeled_names:
                self._exclude_unlabeled(child)
        return [child for child in directory.branches if child.key not in unlabeled_names]

    def _exclude_unlabeled(self, directory: DirectoryNode) -> None:
        reason = f"'{directory.prefix}' is unlabeled (if it is a class, list it in data.classes)"
        self.exclude_images(directory.all_images, reason)

    def _report_empty_children(self, directory: DirectoryNode) -> None:
        # One with subdirectories is more often `runs` or source code than an empty class.
        leaves = [c for c in directory.children if not c.children and c.name != "runs"]
        if empty := [child.prefix for child in leaves if not child.images]:
            self.add_finding(f"No images in {format_names(empty)}.")


def _find_splits(directory: DirectoryNode) -> dict[str, Split]:
    return find_split_names(child.name for child in directory.branches)


def _has_labeled_train_split(parent: DirectoryNode) -> bool:
    return any(parse_split_name(c.name) == "train" and len(c.branches) > 1 for c in parent.branches)


def _check_ambiguous_nesting(directories: list[DirectoryNode]) -> None:
    """Many numbered directories that repeat a few subdirectories may be `patient/class/`."""
    outer = [directory.name for directory in directories]
    inner = sorted({child.name for parent in directories for child in parent.branches})
    is_numbered = all(any(map(str.isdigit, d.name)) and not d.images for d in directories)
    is_repeated = 2 <= len(inner) < len(outer) and len(outer) >= _MIN_NUMBERED_DIRECTORIES
    if is_numbered and is_repeated and not find_split_names(inner):
        raise UserError(
            f"Are the classes {format_names(outer, 3)}, or are those groups such as patients, "
            f"with the classes {format_names(inner)} inside? For the second, set "
            f"data.classes=[{','.join(inner[:8])}{',...' * (len(inner) > 8)}]. "
            "For the first, name one of them in data.display_names, or all in data.classes."
        )
