"""Which pairs of tokens attend, and which table row each pair uses."""

from translution.geometry.pairs import Pairs, query_blocks
from translution.geometry.plan import PairPlan, plan_pairs
from translution.geometry.rules import Geometry, Region, as_grid

__all__ = ["Geometry", "PairPlan", "Pairs", "Region", "as_grid", "plan_pairs", "query_blocks"]
