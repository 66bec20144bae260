"""Most functions of this package also take a stack of matrices, such as experts, along a first axis."""

from torch import Tensor


def pick(values: Tensor, axis: int, index: Tensor) -> Tensor:
    """`index_select` along a negative axis. In a stack, each matrix may have a row of `index` to itself."""
    if index.ndim == 1:
        return values.index_select(axis, index)
    shape, own = [*values.shape], [len(index), *[1] * (values.ndim - 1)]
    shape[axis] = own[axis] = index.shape[1]
    return values.gather(axis, index.reshape(own).expand(shape))


def diagonal_of(matrix: Tensor) -> Tensor:
    return matrix.diagonal(dim1=-2, dim2=-1)


def median_of(vector: Tensor) -> Tensor:
    return vector.median(-1, keepdim=True).values
