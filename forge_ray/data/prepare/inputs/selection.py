"""Which of the files that the user named are the corpus. Where that is not plain, the user must say."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import combinations

import orjson

from forge_ray.data.prepare.inputs import dclm
from forge_ray.data.prepare.inputs.listing import File, Listing, list_files, real_location
from forge_ray.data.prepare.inputs.records import first_texts
from forge_ray.data.prepare.inputs.source import COLUMNAR, FORMATS, KINDS, Reading, Source, split_name
from forge_ray.errors import BadInput
from forge_ray.storage import Folder

# Files that describe a corpus, by their names without the extension.
TEXT_NOTES = re.compile(
    r"(readme|licen[cs]e|copying)([-_. ].*)?|.*[-_. ](readme|licen[cs]e)|notices?|copyright|authors|citation"
    r"|changelog|changes|contributing|code_of_conduct|requirements|terms([-_ ]of[-_ ]use)?|attribution"
    r"|(data(set)?|model)[-_ ]?(card|sheet)|(md5|sha\d*|check)[-_]?sums?|manifest|robots",
    re.IGNORECASE,
)
JSON_NOTES = re.compile(r"(dataset_)?infos?|dataset_dict|dataset-metadata", re.IGNORECASE)
PROSE = (".md", ".rst")
DATA_OR_NOTES = (".json", ".csv", ".tsv")
UNREADABLE_DATA = (".zip", ".7z", ".rar", ".tar", ".tgz", ".lz4", ".br", ".xlsx", ".orc", ".avro")
MOST_PROBED = 100  # more files than this are no description of something else
SPLIT = re.compile(r"(?<![a-z])(train(?:ing)?|test(?:ing)?|val(?:id(?:ation)?)?|dev|eval|held-?out)(?![a-z])")
COPY = re.compile(r"( ?\(\d+\)|[-_ ]+copy( \d+)?)$", re.IGNORECASE)


def find_sources(
    inputs: Sequence[str], output: Folder, reading: Reading, say: Callable[[str], None]
) -> list[Source]:
    """Each file once, sorted, so that the order of the arguments does not matter."""
    found: dict[str, Source] = {}
    for given in dict.fromkeys(inputs):
        listing = list_files(given)
        files = {place: file for place, file in listing.files.items() if not place.startswith(f"{output}/")}
        chosen = dclm.shards(files) or _choose(given, listing._replace(files=files), reading, say)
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
    _refuse_twins(sources, reading)
    return sources


def is_utf8(text: str) -> bool:
    """Python keeps the other bytes of a name or an argument as surrogates."""
    return not re.search("[\ud800-\udfff]", text)


def _choose(given: str, listing: Listing, reading: Reading, say: Callable[[str], None]) -> list[Source]:
    files, stale = listing.files, _stale_arrow_files(listing.files)
    chosen = [each for place in sorted(files.keys() - stale) if (each := _describe(place, files[place]))]
    if len(files) > 1 and (listing.is_folder or not all(_is_note(each) for each in chosen)):
        chosen = _without_notes(chosen, listing.root)
    if listing.is_folder:
        chosen = _without_descriptions(given, chosen, files, reading)
    left = sorted(files.keys() - {each.location for each in chosen})
    if not chosen:
        holds = f" It holds {_named(left)}." if len(left) > 1 else ""
        raise BadInput(f"{given} has nothing that prepare reads: {FORMATS}.{holds}")
    _refuse_merged_splits(given, chosen, listing.root)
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
    stale: set[str] = set()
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


def _is_note(source: Source) -> bool:
    name = split_name(source.location)[0].rsplit("/", 1)[1]
    if source.kind == "text":
        return bool(TEXT_NOTES.fullmatch(name))
    return source.suffix == ".json" and bool(JSON_NOTES.fullmatch(name))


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
    probed = [each for each in sources if each.suffix in DATA_OR_NOTES]
    probed = probed if len(probed) <= MOST_PROBED and len(sources) > 1 else []
    doubtful = {each.location for each in probed if _is_description(each, reading)}
    has_records = any(each.kind != "text" and each.location not in doubtful for each in sources)
    if has_records:
        doubtful |= {each.location for each in sources if each.suffix in PROSE}
    chosen = [each for each in sources if each.location not in doubtful]
    if not chosen:
        return sources  # reading them says what is wrong
    doubtful |= {place for place in files if split_name(place)[1] in UNREADABLE_DATA}
    # A small text file may itself be the description of what could not be read.
    room = sum(each.size for each in chosen) // (1 if has_records else 2)
    if sum(files[place].size or 0 for place in doubtful) > room:
        raise BadInput(
            f"It is not plain which files in {given} are the corpus. prepare would read "
            f"{_named(each.location for each in chosen)}, and leave out {_named(doubtful)}. "
            "Name the files to read, or check --text-field."
        )
    return chosen


def _is_description(source: Source, reading: Reading) -> bool:
    """A table without the text's column, or a JSON file with no document at its start."""
    try:
        return not first_texts(source, reading)
    except BadInput:
        source.open().close()  # a pointer or a missing file is no description
        return source.kind == "csv"


def _refuse_merged_splits(given: str, sources: list[Source], root: str) -> None:
    trains, plain, tests = set(), set(), {}  # each by what its path has before the split's name
    for source in sources:
        relative = split_name(source.location)[0][len(root) :].lower()
        if not (words := list(SPLIT.finditer(relative))):
            plain.add(relative)
        elif words[-1][0].startswith("train"):
            trains.add(relative[: words[-1].start()])
        else:
            tests[source] = relative[: words[-1].start()]
    # Among texts, "test" is as likely to be part of a title.
    merged = [
        source.location
        for source, before in tests.items()
        if before in trains
        or before.rstrip("-_.") in plain
        or (source.kind != "text" and (trains or before.endswith("/")))
    ]
    if merged and len(tests) < len(sources):
        others = [each.location for each in sources if each not in tests]
        raise BadInput(
            f"{given} holds files for evaluation ({_named(merged)}) beside others ({_named(others)}), "
            "and a model would train on both. Name the files or the folder to train on."
        )


def _refuse_twins(sources: list[Source], reading: Reading) -> None:
    namesakes = defaultdict(list)
    for source in sources:
        namesakes[COPY.sub("", split_name(source.location)[0])].append(source)
    for group in namesakes.values():
        starts = {each.location: first_texts(each, reading) for each in group} if len(group) > 1 else {}
        for (one, texts), (other, its_texts) in combinations(starts.items(), 2):
            if texts and its_texts and all(a == b for a, b in zip(texts, its_texts, strict=False)):
                raise BadInput(
                    f"{one} and {other} begin with the same documents, which would count twice. "
                    "Remove one, or name the files to read."
                )


def _named(locations: Iterable[str]) -> str:
    names = sorted(locations)
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
