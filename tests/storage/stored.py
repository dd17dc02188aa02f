"""What the fixtures of `conftest.py` serve."""

from fsspec.implementations.memory import MemoryFileSystem

import jaxfeed as jf

TEXT = b"".join(b"%d\n" % n for n in range(3000))


N = 60
EXAMPLE = {"features": {"x": jf.Spec((None,), "i8")}}
READERS = {
    "t.txt": (jf.read_text, {}),
    "t.jsonl.gz": (jf.read_jsonl, {}),
    "t.csv": (jf.read_csv, {}),
    "t.tfrecord": (jf.read_tfrecord, EXAMPLE),
    "t.array_record": (jf.read_array_record, EXAMPLE),
    "t.parquet": (jf.read_parquet, {}),
    "t.arrow": (jf.read_arrow, {}),
    "t.tar": (jf.read_webdataset, {}),
    "t.npy": (jf.read_npy, {}),
    "t.bin": (jf.read_tokens, {"dtype": "u2", "length": 3, "astype": "i4"}),
    "images": (jf.read_images, {}),
}


class Counted(MemoryFileSystem):
    """A store that notes its reads, and calls `before` ahead of each."""

    protocol = "counted"
    reads, before = (), staticmethod(lambda: None)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("counted://"))

    def cat_file(self, path, start=None, end=None, **options):
        self.before()
        self.reads.append(end - start)
        return self.store[self._strip_protocol(path)].getvalue()[start:end]
