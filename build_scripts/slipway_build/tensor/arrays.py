"""Reads .npy and .npz files as a model's inputs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from zipfile import BadZipFile
from zlib import error as ZlibError

import numpy as np
from numpy.typing import NDArray

from slipway.errors import SlipwayError
from slipway.wire import DTYPES

SUFFIXES = (".npy", ".npz")
# What `np.savez` calls an array that was given no name.
_UNNAMED = "arr_0"


def read(file: Path, datatypes: Mapping[str, str]) -> dict[str, NDArray[Any]]:
    """One array for each input of `datatypes`. A .npy file is mapped, so it may be of any size."""
    if file.suffix.lower() not in SUFFIXES:
        raise SlipwayError(f"{file} is not a .npy or .npz file. Save the arrays with numpy.")
    found: dict[str, Any]
    try:
        loaded = np.load(file, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            found = {_UNNAMED: loaded}
        else:
            with loaded:
                # Others, such as labels, are not even unpacked.
                wanted = {*datatypes, _UNNAMED}
                found = {name: loaded[name] if name in wanted else None for name in loaded}
    except (ValueError, EOFError, BadZipFile, ZlibError) as error:
        cause = "it is pickled or not numpy's" if "pickle" in str(error) else error
        raise SlipwayError(f"Cannot read {file}: {cause}. Save plain arrays with numpy.") from None
    if list(found) == [_UNNAMED] and len(datatypes) == 1:
        found = dict.fromkeys(datatypes, found[_UNNAMED])
    if missing := [name for name in datatypes if not isinstance(found.get(name), np.ndarray)]:
        holds = "one array with no name" if list(found) == [_UNNAMED] else ", ".join(found)
        keywords = ", ".join(f"{name}=..." for name in datatypes)
        raise SlipwayError(
            f"{file} has no {missing[0]!r}; it holds {holds or 'nothing'}. "
            f"Save it with np.savez(file, {keywords})."
        )
    return {name: np.asarray(found[name]) for name in datatypes}


def as_type(array: NDArray[Any], datatype: str, subject: str) -> NDArray[Any]:
    """A copy in another width, as numpy's defaults often need. Whole numbers must survive it."""
    wanted = DTYPES[datatype]
    # Integers for a float input are most often pixels that nobody has scaled.
    is_same_kind = array.dtype.kind in ("f" if wanted.kind == "f" else "biu")
    with np.errstate(over="ignore"):
        converted = np.array(array, wanted, order="C") if is_same_kind else None
    if converted is None or (wanted.kind != "f" and not np.array_equal(array, converted)):
        raise SlipwayError(f"{subject} is {array.dtype}; the model takes {wanted}.")
    return converted
