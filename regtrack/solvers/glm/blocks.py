"""The data of an iterative fit, as row blocks that are in memory or on a cluster."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...parallel import Executor
from ..families import Family
from ..linear.block_matrix import BlockMatrix


@dataclass(frozen=True, kw_only=True, slots=True)
class LikelihoodTerms:
    """Per-row values at fixed coefficients. The deviance, score and information are weighted."""

    eta: np.ndarray  # the linear predictor, including the offset
    mean: np.ndarray
    deviance: np.ndarray
    score: np.ndarray
    information: np.ndarray


@dataclass(frozen=True)
class Response:
    """The response values of some rows, with their weights and offsets."""

    y: np.ndarray
    weights: np.ndarray
    offset: np.ndarray

    def take(self, rows: np.ndarray | slice) -> Response:
        """Return the response of the selected `rows`."""
        return Response(self.y[rows], self.weights[rows], self.offset[rows])

    def evaluate_likelihood(
        self, family: Family, linear_predictor: np.ndarray | float, observed: bool = False
    ) -> LikelihoodTerms:
        """Return each row's likelihood terms at `linear_predictor`, which excludes the offset.

        The deviance is NaN where the mean is outside `family.support`. The information is the
        observed one if `observed` is true, and otherwise the expected one.
        """
        eta = linear_predictor + self.offset
        lower, upper = family.support
        with np.errstate(all="ignore"):
            mean = family.link.mean(eta)
            deviance = self.weights * family.compute_deviance(self.y, mean)
            if len(mean) and not lower < mean.min() <= mean.max() < upper:
                deviance[(mean <= lower) | (mean >= upper)] = np.nan
            score, information = family.compute_score_and_information(self.y, eta, mean, observed)
            return LikelihoodTerms(
                eta=eta,
                mean=mean,
                deviance=deviance,
                score=self.weights * score,
                information=self.weights * information,
            )

    def compute_pearson(self, family: Family, linear_predictor: np.ndarray) -> float:
        """Return Pearson's chi-square at `linear_predictor`, which excludes the offset."""
        mean = family.link.mean(linear_predictor + self.offset)
        return float(self.weights @ ((self.y - mean) ** 2 / family.compute_variance(mean)))


@dataclass(frozen=True)
class EncodedBlock(Response):
    """A block of rows with its response and its model matrix."""

    x: BlockMatrix
    source_block: Any  # the table block from which it was encoded

    def select_columns(self, column_mask: np.ndarray) -> EncodedBlock:
        """Return the block with only the columns where `column_mask` is true."""
        return replace(self, x=self.x.select_columns(column_mask))


class BlockedDesignMatrix:
    """A model matrix and its response, as a sequence of blocks in memory.

    A subclass may send the functions that it is passed to a cluster, so they must not hold a
    reference to a `BlockedDesignMatrix`.
    """

    def __init__(self, blocks: Sequence[EncodedBlock]) -> None:
        self.blocks = blocks

    def map_blocks[T](self, function: Callable[[EncodedBlock], T], /) -> list[T]:
        """Return the result of `function` for each block."""
        return Executor.get_current().map(function, self.blocks)

    def sum_blocks(self, function: Callable[[EncodedBlock], tuple[Any, ...]], /) -> tuple[Any, ...]:
        """Return the elementwise sum, over the blocks, of the tuples that `function` returns."""
        return sum_tuples(self.map_blocks(function))[0]

    def transform_blocks(
        self, transform: Callable[[EncodedBlock], EncodedBlock], /
    ) -> BlockedDesignMatrix:
        """Return the matrix with `transform` applied to each block."""
        return BlockedDesignMatrix(self.map_blocks(transform))

    def select_columns(self, column_mask: np.ndarray) -> BlockedDesignMatrix:
        """Return the matrix with only the columns where `column_mask` is true."""
        if column_mask.all():
            return self
        return self.transform_blocks(lambda block: block.select_columns(column_mask))

    def concatenate_blocks(
        self, function: Callable[[EncodedBlock], tuple[np.ndarray, ...]], /
    ) -> list[np.ndarray]:
        """Concatenate, in block order, each of the arrays that `function` returns."""
        return [np.concatenate(arrays) for arrays in zip(*self.map_blocks(function), strict=True)]


def sum_tuples(results: list[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    """Return the elementwise sum of `results`, in a one-item list that can be reduced again."""
    return [tuple(sum(values[1:], values[0]) for values in zip(*results, strict=True))]
