"""From an SPDX licence expression to the Hub's own names, which are all that a card may use."""

import re

# The Hub's identifiers, from the Licenses page of its documentation.
HUB_LICENSES = frozenset(
    re.findall(
        r"\S+",
        """
        afl-3.0 agpl-3.0 apache-2.0 artistic-2.0 bigcode-openrail-m bigscience-bloom-rail-1.0
        bigscience-openrail-m bsd bsd-2-clause bsd-3-clause bsd-3-clause-clear bsl-1.0 c-uda cc
        cc-by-2.0 cc-by-2.5 cc-by-3.0 cc-by-4.0 cc-by-nc-2.0 cc-by-nc-3.0 cc-by-nc-4.0
        cc-by-nc-nd-3.0 cc-by-nc-nd-4.0 cc-by-nc-sa-2.0 cc-by-nc-sa-3.0 cc-by-nc-sa-4.0 cc-by-nd-4.0
        cc-by-sa-3.0 cc-by-sa-4.0 cc0-1.0 cdla-permissive-1.0 cdla-permissive-2.0 cdla-sharing-1.0
        creativeml-openrail-m deepfloyd-if-license ecl-2.0 epl-1.0 epl-2.0 etalab-2.0 eupl-1.1 gemma
        gfdl gpl gpl-2.0 gpl-3.0 isc lgpl lgpl-2.1 lgpl-3.0 lgpl-lr llama2 lppl-1.3c mit mpl-2.0
        ms-pl ncsa odbl odc-by ofl-1.1 openrail openrail++ osl-3.0 other pddl postgresql unknown
        unlicense wtfpl zlib
        """,
    )
)
# The Hub names these without a version.
_FAMILY = re.compile(r"(c-uda|gfdl|gpl|lgpl|odbl|odc-by|pddl)-[\d.]+(-(no-)?invariants)?")


def card_license(spdx: str) -> str:
    """The lines of a card's front matter that state this licence."""
    name = spdx.strip().lower()
    plain = re.sub(r"(-only|-or-later|(?<=\d)\+)$", "", name)
    if plain in HUB_LICENSES:
        return f'license: "{plain}"'
    if family := _FAMILY.fullmatch(plain):
        return f'license: "{family[1]}"'
    slug = "-".join(re.findall(r"[a-z0-9.]+", name)) or "unnamed"
    return f'license: "other"\nlicense_name: "{slug}"'
