import pytest
import torch

from meshwright.errors import InputError
from meshwright.runtime.shards import Box
from meshwright.weights.lazy import LazyTensor
from meshwright.weights.mappers import Cast, Chain, Concatenate, Rename, SideBySide, Split, Stack, Transpose


def lazy(**shapes):
    torch.manual_seed(0)
    return {name.replace("_", "."): LazyTensor.of(torch.randn(shape)) for name, shape in shapes.items()}


def read(tensors):
    return {name: tensor.whole() for name, tensor in tensors.items()}


MAPPER = Chain(
    Rename("h.*", "layers.*"),
    SideBySide(
        Concatenate(["*.q", "*.k"], "*.qk", sizes=[4, 2]),
        Split("*.both", ["*.left", "*.right"], dim=-1),
        Stack("*.e.#", "*.experts"),
    ),
    Transpose("*.experts"),
    Cast("*.qk", torch.float32, torch.float64),
)
FILE = lazy(h_0_q=(4, 3), h_0_k=(2, 3), h_0_both=(3, 8), norm=(), **{f"h_0_e_{n}": (2, 5) for n in range(12)})


def test_pieces_compose_to_what_plain_torch_gives():
    file = read(FILE)
    expected = {
        "layers.0.qk": torch.cat([file["h.0.q"], file["h.0.k"]]).double(),
        "layers.0.left": file["h.0.both"][:, :4],
        "layers.0.right": file["h.0.both"][:, 4:],
        "layers.0.experts": torch.stack([file[f"h.0.e.{n}"] for n in range(12)]).mT,
        "norm": file["norm"],
    }
    torch.testing.assert_close(read(MAPPER(FILE)), expected, rtol=0, atol=0)


def test_the_inverse_restores_the_file():
    torch.testing.assert_close(read(MAPPER.inverse()(MAPPER(FILE))), read(FILE), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "box"),
    [
        ("layers.0.qk", Box((3, 1), (2, 2))),
        ("layers.0.right", Box((1, 1), (2, 3))),
        ("layers.0.experts", Box((9, 1, 1), (3, 2, 1))),
    ],
)
def test_a_box_reads_only_its_own_elements(name, box):
    counts = []

    def counted(tensor):
        def read_box(box):
            counts.append(tensor.read(box).numel())
            return tensor.read(box)

        return LazyTensor(tensor.shape, tensor.dtype, read_box)

    part = MAPPER({key: counted(tensor) for key, tensor in FILE.items()})[name].read(box)
    assert torch.equal(part, MAPPER(FILE)[name].whole()[box.slices])
    assert sum(counts) == part.numel()


def test_mappers_side_by_side_can_swap_names():
    tensors = lazy(a=(1,), b=(2,))
    assert SideBySide(Rename("a", "b"), Rename("b", "a"))(tensors) == {"a": tensors["b"], "b": tensors["a"]}


@pytest.mark.parametrize(
    ("mapper", "tensors", "message"),
    [
        (Rename("a", "b"), lazy(a=(1,), b=(1,)), "More than one tensor is mapped to b"),
        (Rename("*.a", "b"), lazy(x_a=(1,)), "as many"),
        (Concatenate(["*.a", "*.b"], "*.c"), lazy(x_a=(1,)), "lack x.b"),
        (Concatenate(["a", "b"], "c"), lazy(a=(1,), b=(2,)), "no sizes"),
        (Concatenate(["a", "b"], "c"), lazy(a=(1, 2), b=(1, 3)), "cannot be joined"),
        (Split("a", ["b", "c"]), lazy(a=(3,)), "does not split"),
        (Stack("e.#", "e"), lazy(e_0=(1,), e_2=(1,)), "lack e.1"),
        (Transpose("a"), lazy(a=(3,)), "has no dim"),
    ],
)
def test_a_conversion_that_would_lose_something_is_refused(mapper, tensors, message):
    with pytest.raises(InputError, match=message):
        mapper(tensors)
