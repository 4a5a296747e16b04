import random

import pytest

from payload_processor.extproc.upload import Upload
from payload_processor.pipeline.limits import Budget, Holding, Limits


def collect(chunks):
    upload = Upload({}, True, Limits(), Holding(Budget(Limits())))
    for chunk in chunks:
        upload.add(chunk)
    return upload.finish()


@pytest.mark.parametrize("seed", range(20))
def test_chunks_of_any_size_and_type_are_joined_in_order(seed):
    dice = random.Random(seed)
    chunks = [dice.randbytes(dice.choice([10, 30_000, 300_000, 1 << 20])) for _ in range(4)]
    assert collect(dice.choice([bytes, bytearray])(chunk) for chunk in chunks) == b"".join(chunks)


def test_a_large_chunk_becomes_the_body_and_later_ones_keep_nothing():
    large, later = bytearray(1 << 20), bytearray(1 << 20)
    assert collect([b"small", large, later]) is large
    assert (len(large), len(later)) == (5 + (2 << 20), 0)
