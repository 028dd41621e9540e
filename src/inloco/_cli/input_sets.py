"""The input sets of `inloco check`: one from files, or many from folders."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from inloco._base.errors import ArgumentError
from inloco._cli.arrays import holds_arrays
from inloco._cli.feeds import Feeds, ModelInputs, Source, Wishes, read_sources, refuse_missing, sources_of
from inloco._cli.folders import list_folder
from inloco._cli.images import ImageOptions

# The files of each set, by what tells it from the others in its folder.
_Members = dict[Path, list[Source]]


@dataclass(frozen=True)
class InputSet:
    # Its file or subfolder; None for the only set, where no folder was given.
    title: Path | None
    sources: list[Source]


class InputSets:
    """Finds the files at once, and reads a set when it is asked for."""

    def __init__(self, wishes: Wishes, inputs: ModelInputs) -> None:
        self._wishes, self._inputs = wishes, inputs
        self.passed_over: list[Path] = []
        given = sources_of(wishes.inputs, inputs)
        shared = [(name, path) for name, path in given if not os.path.isdir(path)]
        folders = [(path, self._members(name, path)) for name, path in given if os.path.isdir(path)]
        self.sets = [InputSet(title, own + shared) for title, own in _matched(folders)] or [
            InputSet(None, shared)
        ]
        self.files = list(dict.fromkeys(path for each in self.sets for _, path in each.sources))
        self._images = {path for path in self.files if not holds_arrays(path)}

    def _members(self, name: str | None, folder: Path) -> _Members:
        listing, members = list_folder(folder), _Members()
        self.passed_over += listing.passed_over
        for path in listing.files:
            place = path.relative_to(folder)
            if name is None and len(self._inputs.all) > 1 and path.stem in self._inputs.all:
                members.setdefault(place.parent, []).append((path.stem, path))
            else:
                members[place] = [(name, path)]
        return members

    def read(self, input_set: InputSet) -> Feeds:
        wishes = self._wishes
        if self._images and self._images.isdisjoint(path for _, path in input_set.sources):
            # These options are meant for the images among the other sets.
            wishes = replace(wishes, shapes=[], images=ImageOptions())
        feeds = read_sources(input_set.sources, wishes, self._inputs)
        if input_set.title is None:
            refuse_missing(feeds, self._inputs)
        return feeds


def _matched(folders: Sequence[tuple[Path, _Members]]) -> list[tuple[Path, list[Source]]]:
    """Several folders hold parts of the same sets, under the same names but for the suffixes."""
    if len(folders) <= 1:
        return [(folder / place, own) for folder, members in folders for place, own in members.items()]
    sets: dict[Path, dict[int, tuple[Path, list[Source]]]] = {}
    for number, (folder, members) in enumerate(folders):
        for place, own in members.items():
            is_file = folder / place == own[0][1]
            parts = sets.setdefault(place.with_suffix("") if is_file else place, {})
            if number in parts:
                raise ArgumentError(f"{parts[number][0]} and {folder / place} are both for one input set")
            parts[number] = folder / place, own
    for parts in sets.values():
        if lacking := [folder for number, (folder, _) in enumerate(folders) if number not in parts]:
            raise ArgumentError(
                f"folder {lacking[0]} has nothing to go with {next(iter(parts.values()))[0]}: "
                "several folders are matched by their files' names, each for other inputs"
            )
    return [(parts[0][0], [each for _, own in parts.values() for each in own]) for parts in sets.values()]
