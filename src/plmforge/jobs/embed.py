"""`embed`: a vector for each row of a table."""

from pathlib import Path

import numpy as np

from plmforge.inference.engine import Vectors
from plmforge.jobs.inputs import Names, choose_input, counted
from plmforge.jobs.load import load
from plmforge.support.atomic import PathLike, new_file
from plmforge.support.errors import InputError
from plmforge.text.columns import Columns
from plmforge.text.examples import open_texts, texts_of
from plmforge.text.tables import Data
from plmforge.text.writers import Output, write_rows


def embed(
    model: PathLike,
    data: Data = None,
    *,
    text: Names = None,
    text_pair: Names = None,
    text_column: Names = None,
    pair_column: str | None = None,
    pooling: str | None = None,
    max_length: int | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    device: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
) -> Vectors | list[Vectors] | None:
    """Return `[rows, width]`, or with `pooling="none"` one `[tokens, width]` for each row.

    With `out`, a `.npy` or `.jsonl` file or `-`, stream them there and return nothing.
    """
    data = choose_input(data, text, text_pair)
    suffix = Path(out or "-").suffix.lower()
    if out is not None and str(out) != "-" and suffix not in (".npy", ".jsonl"):
        raise InputError(f"--out {out} must end in .npy or .jsonl.")
    if suffix == ".npy" and pooling == "none":
        raise InputError("Token vectors differ in number, so they do not fit .npy. Write .jsonl.")
    loaded = load(model, max_length=max_length, device=device, precision=precision, threads=threads)
    table, columns = open_texts(data, Columns.asked(text_column, pair_column), loaded.columns)
    texts = (text for _, text in texts_of(table, columns))
    vectors = counted(loaded.embed_stream(texts, pooling), table.count, "Embedding")
    if out is None:
        return list(vectors) if pooling == "none" else np.stack(list(vectors))
    if suffix == ".npy":
        shape = table.count, loaded.config.network.encoder.width
        with new_file(out, overwrite=overwrite) as draft, draft.open("wb") as file:
            header = {"descr": np.dtype(np.float32).str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
            file.writelines(vector.tobytes() for vector in vectors)
    else:
        rows = ({"embedding": vector.tolist()} for vector in vectors)
        write_rows(Output(["embedding"], rows, ()), out, overwrite=overwrite)
    return None
