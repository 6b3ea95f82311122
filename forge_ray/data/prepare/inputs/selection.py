"""Which of the files that the user named are the corpus. Where that is not plain, the user must say."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import orjson

from forge_ray.data.prepare.inputs import dclm
from forge_ray.data.prepare.inputs.listing import File, Listing, list_files, real_location
from forge_ray.data.prepare.inputs.records import first_texts
from forge_ray.data.prepare.inputs.source import COLUMNAR, FORMATS, KINDS, Reading, Source, split_name
from forge_ray.data.prepare.inputs.tables import NoSuchColumn
from forge_ray.errors import BadInput, is_utf8
from forge_ray.storage import Folder

# Files that describe a corpus, by their names without the extension.
NOTES = re.compile(
    r"(readme|licen[cs]e|copying|notice)([-_.].*)?|(md5|sha\d*|check)[-_]?sums?|requirements"
    r"|dataset_(infos?|dict)|dataset-metadata|info",
    re.IGNORECASE,
)
# These may also be the titles of texts, or files of records.
LIKELY_NOTES = re.compile(
    r"(.*[-_. ])?(readme|licen[cs]e|notes?|meta(data)?|stat(e|s|istics)|config|summary|info|card|sheet)"
    r"|about|description|copyright|authors|credits|citation|changelog|changes|terms([-_ ]of[-_ ]use)?"
    r"|attribution|manifest|index|schema|sources?|urls|files|robots|todo",
    re.IGNORECASE,
)
PROSE = (".md", ".rst")
DATA_OR_NOTES = (".json", ".csv", ".tsv")
UNREADABLE_DATA = (".zip", ".7z", ".rar", ".tar", ".tgz", ".lz4", ".br", ".xlsx", ".orc", ".avro")
MOST_PROBED = 100  # more files than this are no description of something else
SPLIT = re.compile(r"(?<![a-z])(train(?:ing)?|test(?:ing)?|val(?:id(?:ation)?)?|dev|eval|held-?out)(?![a-z])")
MAP_CACHE = re.compile(r"/cache-[0-9a-f]+(_\d+_of_\d+)?\.arrow$")
COMPARED_DOCUMENTS = 5
COPY = re.compile(r"( ?\(\d+\)|[-_ ]+copy( \d+)?)$", re.IGNORECASE)


def find_sources(
    inputs: Sequence[str], output: Folder, reading: Reading, say: Callable[[str], None], merge_splits: bool
) -> list[Source]:
    """Each file once, sorted, so that the order of the arguments does not matter."""
    found: dict[str, Source] = {}
    for given in dict.fromkeys(inputs):
        listing = list_files(given)
        files = {place: file for place, file in listing.files.items() if not place.startswith(f"{output}/")}
        if not (chosen := dclm.shards(files)):
            chosen = _choose(given, listing._replace(files=files), reading, say)
            if not merge_splits:
                _refuse_merged_splits(f"{given} holds", chosen, listing.root, are_named=False)
        found |= {each.location: each for each in chosen}
    distinct: dict[str, Source] = {}
    for location in sorted(found):
        distinct.setdefault(real_location(location), found[location])
    sources = list(distinct.values())
    shards = [each.location for each in sources if each.kind == "dclm"]
    if 0 < len(shards) < len(sources):
        raise BadInput(
            f"DCLM's shards ({_named(shards)}) cannot share a dataset with text. "
            "Prepare each apart, and mix them in data.path."
        )
    if not (merge_splits or shards):  # the shell turns *.jsonl into names before we see it
        root = os.path.commonprefix(list(found)).rpartition("/")[0]  # noqa: RUF071 - these may be URIs
        _refuse_merged_splits("The inputs hold", sources, root, are_named=True)
    _refuse_twins(sources, reading)
    return sources


def _choose(given: str, listing: Listing, reading: Reading, say: Callable[[str], None]) -> list[Source]:
    files, stale = listing.files, _stale_arrow_files(listing.files)
    chosen = [each for place in sorted(files.keys() - stale) if (each := _describe(place, files[place]))]
    if len(files) > 1 and (listing.is_folder or not all(map(_is_note, chosen))):
        chosen = _without_notes(chosen, listing.root)
    if listing.is_folder:
        chosen = _without_descriptions(given, chosen, files, reading)
    left = sorted(files.keys() - {each.location for each in chosen})
    if not chosen:
        holds = f" It holds {_named(left)}." if len(left) > 1 else ""
        raise BadInput(f"{given} has nothing that prepare reads: {FORMATS}.{holds}")
    if left:
        say(f"Left out {len(left):,} file(s) in {given} that are not documents: {_named(left)}")
    return chosen


def _describe(location: str, file: File) -> Source | None:
    _, suffix, compression = split_name(location)
    kind = KINDS.get(suffix)
    if kind is None or (kind in COLUMNAR and compression):
        return None
    if not is_utf8(location):
        raise BadInput(f"The name of {location} is not UTF-8. Rename it.")
    if file.size is None:
        raise BadInput(f"{location} is a link to a file that is missing. Fetch the file, or remove the link.")
    return Source(location, file.size, file.modified, kind, compression)


def _stale_arrow_files(files: dict[str, File]) -> set[str]:
    """In a folder from `save_to_disk`, all but the listed files. `map` leaves altered copies there."""
    stale = {place for place in files if MAP_CACHE.search(place)}
    stale = stale if len(stale) < len(files) else set()  # the user named them
    for parent in [place.removesuffix("/state.json") for place in files if place.endswith("/state.json")]:
        try:
            entries = orjson.loads(Folder(parent).read("state.json"))["_data_files"]
            listed = {f"{parent}/{entry['filename']}" for entry in entries}
        except (ValueError, KeyError, TypeError, FileNotFoundError):
            continue  # another program's file
        if absent := sorted(listed - files.keys()):
            raise BadInput(f"{parent}/state.json lists files that are missing: {_named(absent)}. Fetch them.")
        stale |= {place for place in files if place.rsplit("/", 1)[0] == parent} - listed
    return stale


def _is_note(source: Source, names: re.Pattern[str] = NOTES) -> bool:
    name = split_name(source.location)[0].rsplit("/", 1)[1]
    return (source.kind == "text" or source.suffix == ".json") and bool(names.fullmatch(name))


def _without_notes(sources: list[Source], root: str) -> list[Source]:
    rest = [each for each in sources if not _is_note(each)]
    if rest and all(each.kind == "text" for each in rest):
        # Deep in a tree of texts, a README is one more text.
        rest += [
            each
            for each in sources
            if each.kind == "text" and _is_note(each) and each.location.rsplit("/", 1)[0] != root
        ]
    return rest


def _without_descriptions(
    given: str, sources: list[Source], files: dict[str, File], reading: Reading
) -> list[Source]:
    """Less the small files that hold no documents, such as statistics, and prose beside records."""
    probed = [each for each in sources if each.suffix in DATA_OR_NOTES and not each.compression]
    probed = probed if len(probed) <= MOST_PROBED and len(sources) > 1 else []
    empty = {each for each in probed if _has_no_documents(each, reading)}
    records = {each.suffix for each in sources if each.kind != "text" and each not in empty}
    # Among others of its format, such a file is more likely a faulty part of the corpus.
    doubtful = {each.location for each in empty if each.suffix not in records or _is_note(each, LIKELY_NOTES)}
    if records:
        texts = [each for each in sources if each.kind == "text"]
        doubtful |= {each.location for each in texts if each.suffix in PROSE or _is_note(each, LIKELY_NOTES)}
    chosen = [each for each in sources if each.location not in doubtful]
    if not chosen:
        return sources  # reading them says what is wrong
    doubtful |= {place for place in files if split_name(place)[1] in UNREADABLE_DATA}
    # A small text file may itself be the description of what could not be read.
    room = sum(each.size for each in chosen) // (1 if records else 2)
    if sum(files[place].size or 0 for place in doubtful) > room:
        raise BadInput(
            f"It is not plain which files in {given} are the corpus. prepare would read "
            f"{_named(each.location for each in chosen)}, and leave out {_named(doubtful)}. "
            "Name the files to read, or check --text-field."
        )
    plain = [each.location for each in chosen if each.kind == "text"]
    if plain and records and records <= set(DATA_OR_NOTES):
        raise BadInput(
            f"It is not plain whether the texts in {given} ({_named(plain)}) belong with its records "
            f"({_named(each.location for each in chosen if each.kind != 'text')}). Name the files to read."
        )
    return chosen


def _has_no_documents(source: Source, reading: Reading) -> bool:
    try:
        return not first_texts(source, reading)
    except NoSuchColumn:
        return True


def _refuse_merged_splits(subject: str, sources: list[Source], root: str, *, are_named: bool) -> None:
    """Among files that were named, it takes a pair such as train.jsonl and test.jsonl."""
    trains, plain, tests = set(), set(), {}  # each by what its path has before the split's name
    for source in sources:
        relative = split_name(source.location)[0][len(root) :].lower()
        if not (words := list(SPLIT.finditer(relative))):
            plain.add(relative)
        elif words[-1][0].startswith("train"):
            trains.add(relative[: words[-1].start()])
        else:
            tests[source] = relative[: words[-1].start()]

    def is_suspect(source: Source, before: str) -> bool:
        # Among texts, "test" is as likely to be part of a title.
        is_among_records = source.kind != "text" and bool(trains or before.endswith("/"))
        return is_among_records or before.rstrip("-_.") in plain

    merged = [
        source.location
        for source, before in tests.items()
        if before in trains or (not are_named and is_suspect(source, before))
    ]
    if merged and len(tests) < len(sources):
        others = [each.location for each in sources if each not in tests]
        raise BadInput(
            f"{subject} files for evaluation ({_named(merged)}) beside others ({_named(others)}), "
            "and a model would train on both. Name only what it should train on, or add --merge-splits."
        )


def _refuse_twins(sources: list[Source], reading: Reading) -> None:
    namesakes = defaultdict(list)
    for source in sources:
        namesakes[COPY.sub("", split_name(source.location)[0])].append(source)
    for group in (group for group in namesakes.values() if len(group) > 1):
        starts: dict[int, Source] = {}
        for source in group:
            texts = tuple(first_texts(source, reading)[:COMPARED_DOCUMENTS])
            if texts and (twin := starts.setdefault(hash(texts), source)) is not source:
                raise BadInput(
                    f"{twin.location} and {source.location} begin with the same documents, which would count "
                    "twice. Remove one, or name only the other."
                )


def _named(locations: Iterable[str]) -> str:
    names = sorted(locations)
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
