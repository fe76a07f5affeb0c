"""Which pairs of tokens attend, and which table row each pair uses."""

from translution.geometry.blocks import query_blocks
from translution.geometry.pairs import Pairs
from translution.geometry.plan import FarRow, PairPlan, Workload, plan_pairs
from translution.geometry.rules import Geometry, Region, as_grid
from translution.geometry.stencil import Neighbours, Stencil

__all__ = [
    "FarRow",
    "Geometry",
    "Neighbours",
    "PairPlan",
    "Pairs",
    "Region",
    "Stencil",
    "Workload",
    "as_grid",
    "plan_pairs",
    "query_blocks",
]
