"""`jaxfeed save`: computes the rows of a config's `make_rows` into a folder or a bucket."""

from absl import app, flags

from jaxfeed.api.dataset import Rows
from jaxfeed.cli import configs
from jaxfeed.remote import on_ray
from jaxfeed.storage import urls

_OUTPUT = flags.DEFINE_string("output", None, "The folder or URL to save to.", required=True)
_PART = flags.DEFINE_integer("part", None, "Do only this part, from 0, of --parts.", 0)
_PARTS = flags.DEFINE_integer("parts", None, "How many parts share the work.", 1)
_RAY = flags.DEFINE_bool("ray", False, "Run all --parts as tasks on the Ray cluster.")
_OVERWRITE = flags.DEFINE_bool("overwrite", False, "Delete what has been saved there first.")
_EXECUTOR = configs.executor_flags(__name__, "Threads that compute; default: the cores.")


def _save() -> None:
    if (_PART.value is not None) + _RAY.value != (_PARTS.value is not None):
        raise app.UsageError("--parts goes with either --part, for one of them, or --ray, for all.")
    if _PARTS.value and (_PART.value or 0) >= _PARTS.value:
        raise app.UsageError(
            f"--part={_PART.value} is not below --parts={_PARTS.value}. Number the parts from 0."
        )
    if _PARTS.value and _OVERWRITE.value:
        raise app.UsageError("Parts cannot --overwrite. Delete the old save, or change --output.")
    with configs.plan("make_rows") as rows:
        if not isinstance(rows, Rows):
            raise app.UsageError(f"make_rows returned {rows!r}. Return the rows, before batch.")
        if _RAY.value:
            written = on_ray.save_parts(rows, _OUTPUT.value, _PARTS.value or 1, _EXECUTOR())
        else:
            part = None if _PART.value is None else (_PART.value, _PARTS.value or 1)
            written = rows.save(
                _OUTPUT.value, executor=_EXECUTOR(), part=part, overwrite=_OVERWRITE.value
            )
    share = "" if _PART.value is None else f"Part {_PART.value} of {_PARTS.value}: "
    where = repr(urls.redacted(_OUTPUT.value))
    if written:
        print(f"{share}Saved {written:,} rows to {where}.")
    else:
        print(f"{share}Nothing to do: every row is in {where} already.")


def run() -> None:
    configs.run(_save)
