"""Recognises a language by its code or its name."""

import functools
import re

import babel

_FILLERS = r"\b(texts?|sentences?|phrases?|words?|translations?|lang|language|source|target)\b"
_NAMED_IN = ("en", "de", "fr", "es")  # Besides a run's own two languages.


def base_code(language: str) -> str:
    """ "en" for "EN", "en-US" and "eng"."""
    code = re.split("[-_]", language.strip().lower())[0]
    return babel.core.get_global("language_aliases").get(code, code).partition("_")[0]


@functools.lru_cache(256)  # A TMX file names the language of every sentence.
def language_of(cell: str, languages: tuple[str, str]) -> str | None:
    """The code of the language that a header's cell names, such as "German" or "de_text"."""
    cell = cell.strip(' "').lower()
    if own := next((each for each in languages if each.lower() == cell), None):
        return own
    bare = re.sub(_FILLERS + r"|\(.*\)|[/:]", " ", cell[:100].replace("_", " ")).strip()
    names = _names(*map(base_code, languages))
    code = base_code(bare) if re.fullmatch(r"[a-z]{2,3}([- ][a-z]{2,4})?", bare) else None
    code = names.get(bare) or (code and base_code(code.split()[0]))
    fitting = [each for each in languages if base_code(each) == code]
    if len(fitting) == 1:
        return fitting[0]
    return code if bare in names or re.fullmatch("[a-z]{2}([-_][a-z]{2,4})?", cell) else None


def languages_in(name: str, languages: tuple[str, str]) -> list[str]:
    """Those of `languages` that a file's name mentions, in its order."""
    found = (language_of(word, languages) for word in re.findall(r"[^\W\d_]+", name))
    return list(dict.fromkeys(each for each in found if each in languages and each))


@functools.cache
def _names(*codes: str) -> dict[str, str]:
    locales = (babel.Locale(x) for x in (*codes, *_NAMED_IN) if babel.localedata.exists(x))
    return {
        name.lower(): code
        for locale in locales
        for code, name in locale.languages.items()
        if len(code) == 2
    }
