"""One name means one thing, so that a search for a class finds one definition."""

import re
from collections import Counter

from scripts.check_codes import FOLDERS, ROOT


def test_no_two_public_classes_share_a_name():
    sources = [path.read_text() for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")]
    names = Counter(name for source in sources for name in re.findall(r"^class ([A-Z]\w*)", source, re.MULTILINE))
    shared = {name for name, count in names.items() if count > 1}
    assert shared == {"Record"}  # the API's subclass of the stored one
