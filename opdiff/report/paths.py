"""Short paths for whatever is shown. Stored results keep the whole ones, by which the files are found."""

import os
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from opdiff.loading import is_installed

_OURS = Path(__file__).parent.parent
_START = r"(?<![^\s(\[\"'=,;])"
_INSTALLED = r"(?:[^\s(\[\"'=,;]*/)?(?:site|dist)-packages/"


def shortener(places: Iterable[str | None] = ()) -> Callable[[str], str]:
    """A function that makes the paths in a text relative to the working folder, or to their package.

    `places` are the `file:line` that will be shown. If a file among them would then pass for its
    installed namesake, as when a library is compared with an edited copy, the paths keep them apart.
    """
    files = {place.rpartition(":")[0] for place in places if place}
    shorten = _shortener("")
    return shorten if len(set(map(shorten, files))) == len(files) else _shortener("site-packages/")


def _shortener(installed_mark: str) -> Callable[[str], str]:
    here = re.escape(os.getcwd().rstrip(os.sep) + os.sep) if os.getcwd() != os.sep else "(?!)"
    # A folder with a space in its name can only be told from the sentence around it if it is known.
    known = [re.escape(one + os.sep) for one in sys.path if is_installed(one)]
    installed = re.compile(f"{_START}(?:{'|'.join([*known, _INSTALLED])})")
    local = re.compile(f"{_START}(?:{here}|{re.escape(f'{_OURS.parent}{os.sep}')}(?={_OURS.name}/))(?=\\S)")
    return lambda text: installed.sub(installed_mark, local.sub("", text)) if os.sep in text else text
