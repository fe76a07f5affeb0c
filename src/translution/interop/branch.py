"""The two kinds of branch, built from their options."""

from collections.abc import Mapping
from typing import Any

from translution import checks
from translution.geometry import Geometry
from translution.interop.alpha_branch import Branch
from translution.interop.depthwise_branch import DepthwiseBranch

AnyBranch = Branch | DepthwiseBranch

OPTIONS = {"alpha": ("rank", "relative", "sharing", "radius", "backend"), "depthwise": ("rank", "radius")}


def default_options(mixer: str, axes: int) -> dict[str, Any]:
    """With the largest default rank."""
    if mixer == "depthwise":
        return {"mixer": mixer, "rank": 32, "radius": 3 if axes == 1 else 1}
    sharing = {"sharing": "log", "radius": 4} if axes == 1 else {"sharing": "clip", "radius": 2}
    return {"rank": 4, "relative": "qkv", **sharing, "backend": "auto"}


def build_branch(host: Any, options: Mapping[str, Any]) -> AnyBranch:
    """One block's branch, on the meta device. `options` may name another grid than the host's."""
    shape = {"grid": options.get("grid", host.grid), "causal": host.causal, "class_token": host.class_token}
    if checks.one_of("mixer", options.get("mixer", "alpha"), tuple(OPTIONS)) == "depthwise":
        return DepthwiseBranch(host.dim, Geometry.create(**shape), rank=options["rank"], radius=options["radius"])
    if host.refusal:
        raise ValueError(host.refusal)
    sharing = checks.one_of("sharing", options["sharing"], ("none", "clip", "log"))
    if sharing == "none" and host.prefix > 1:
        raise ValueError("a host with register tokens needs sharing 'clip' or 'log', got 'none'")
    geometry = Geometry.create(**shape, sharing=sharing, radius=options["radius"])
    rest = {key: options[key] for key in ("rank", "relative", "backend")}
    return Branch(host.dim, host.heads, host.head_dim, geometry, **rest)
