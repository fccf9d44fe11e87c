"""A section reads back whole and passes its checksum, however its bytes were handed over."""

import errno
import io
import threading

import numpy as np
import pytest

from epkit._artifacts.container import Container, Writer


def chunks_of(*sizes):
    return [np.random.default_rng(size).integers(0, 256, size, np.uint8) for size in sizes]


@pytest.mark.parametrize("sizes", [(), (0, 5, 0), (3 << 20, 7, 1 << 20), (40_000,) * 100], ids=len)
def test_buffers_and_blocks_give_the_same_section(sizes):
    chunks, file = chunks_of(*sizes), io.BytesIO()
    writer = Writer(file)
    numbers = writer.add(chunks), writer.add_blocks(chunk.data for chunk in chunks)
    writer.finish("test", {})
    container = Container(file.getvalue())
    for number in numbers:
        assert bytes(container.section(number)) == b"".join(chunks)


def test_a_full_disk_leaves_no_thread_hashing():
    class FullDisk(io.BytesIO):
        def writelines(self, _):
            raise OSError(errno.ENOSPC, "no space left")

    with pytest.raises(OSError, match="no space left"):
        Writer(FullDisk()).add(chunks_of(32 << 20) * 16)
    assert "epkit-hashing" not in [thread.name for thread in threading.enumerate()]
