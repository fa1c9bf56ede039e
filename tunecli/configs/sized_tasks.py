"""An open task is tuned as several sized tasks: itself, with each band's sizes as typical."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise

from tunecli.compiler.ranges import Ranges, Variant
from tunecli.configs.shared_packing import SharedPacking
from tunecli.configs.traffic import Band
from tunecli.ops.task import Task, with_typical
from tunecli.schedules.registry import space_for, templates
from tunecli.schedules.render import packers_for
from tunecli.schedules.template import Config
from tunecli.sizes import bounds
from tunecli.targets.target import Target

_LEAST_REACH = 4.0
"""A config serves calls with this many times more or less work than it was tuned for."""
_MOST_WORK = 2**63 - 1


def sized_tasks(task: Task, bands: Sequence[Band]) -> dict[Task, float]:
    """Each with its share of the calls. A fixed task is its own only one."""
    shares: dict[Task, float] = defaultdict(float)
    for band in bands:
        sized = with_typical(task, band.sizes)
        # Nothing can be timed at sizes that leave it no work.
        shares[sized if sized.typical.flops > 0 else task] += band.share
    return {sized: round(share, 6) for sized, share in shares.items()}


def current_config(task: Task, sized: Task, config: Config, target: Target) -> Config | None:
    """A sized task's stored config in today's version, or None where it is stale.

    The task's own default is tried at every size, even where its template would turn it down.
    """
    return space_for(sized, target).current(config) or space_for(task, target).current(config)


def ranges_of(
    task: Task, configs: Mapping[Task, Config], default: Config, target: Target
) -> Config | Ranges:
    """Each call gets the config of the sized task whose work is nearest to its own.

    Far outside the tuned sizes it gets the default, or the like of it for their packing.
    """
    if not task.symbols or all(config == default for config in configs.values()):
        return next(iter(configs.values()))
    kernels = {
        sized: (task if config == default else sized, config) for sized, config in configs.items()
    }
    packings = {sized: packers_for(*kernel, target) for sized, kernel in kernels.items()}
    # Entries from several runs need not share a packing, and the model can hold only one.
    packing = max(packings.values(), key=list(packings.values()).count)
    ordered = sorted((sized for sized in configs if packings[sized] == packing), key=_work)
    chosen, works = [kernels[sized] for sized in ordered], list(map(_work, ordered))
    reach = max([_LEAST_REACH, *(larger / smaller for smaller, larger in pairwise(works))])
    limits = [math.sqrt(smaller * larger) for smaller, larger in pairwise(works)]
    if packers_for(task, default, target) != packing:
        space = SharedPacking(task, target, templates(), chosen[0][1])
        default = min(
            space.defaults, key=lambda one: space.features(one).estimate_s, default=default
        )
    if packers_for(task, default, target) == packing:
        chosen = [(task, default), *chosen, (task, default)]
        limits = [works[0] / reach, *limits, works[-1] * reach]
    least, most = bounds(task.flops)
    variants: list[Variant] = []
    for limit, (emitted, config) in zip([*limits, most], chosen, strict=True):
        if limit >= least and not (variants and variants[-1].most >= most):
            if variants and (variants[-1].task, variants[-1].config) == (emitted, config):
                variants.pop()
            variants.append(Variant(min(int(limit), most, _MOST_WORK), emitted, config))
    return Ranges(task.flops, tuple(variants))


def nearest(sized: Sequence[Task], sizes: Mapping[str, int]) -> Task:
    """The one whose config a call of these sizes runs."""
    work = _work(with_typical(sized[0], sizes))
    return min(sized, key=lambda one: abs(math.log(_work(one) / work)))


def _work(task: Task) -> int:
    return max(task.typical.flops, 1)
