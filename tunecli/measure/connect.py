"""Choosing where to measure."""

import logging
import threading

from tunecli.errors import DeviceError
from tunecli.measure.local import LocalMeasurer
from tunecli.measure.protocol import MeasureOptions, Measurer
from tunecli.measure.services import Setup
from tunecli.measure.user.replay import ReplayMeasurer
from tunecli.schedules.plugins import read_plugins
from tunecli.targets.compilers import compiler_version
from tunecli.targets.cpu.cores import usable_cores
from tunecli.targets.parse import parse_target, split_target

logger = logging.getLogger(__name__)


def open_measurer(
    target_text: str,
    threads: int | None,
    options: MeasureOptions,
    stop: threading.Event,
    cluster: str | None = None,
) -> Measurer:
    """What the target's text leaves out is detected here, or on the cluster's workers."""
    plugins = read_plugins(options.plugins)
    if options.kernel and options.kernel.recorded:
        return ReplayMeasurer(options.kernel, parse_target(target_text, threads))
    if cluster is not None:
        split_target(target_text, threads)
        try:
            from tunecli.measure.cluster.measurer import ClusterMeasurer
        except ModuleNotFoundError as error:
            raise DeviceError(
                f"--cluster needs Dask, and {error.name} is not installed; install tunecli with "
                "its cluster extra, as 'tunecli[cluster]'"
            ) from error
        return ClusterMeasurer(cluster, target_text, threads, options, plugins, stop)
    for language in options.languages:
        compiler_version(language)
    target = parse_target(target_text, threads)
    measurer = LocalMeasurer(Setup(target, options, plugins), stop)
    if options.timed and target.host_threads > usable_cores():
        logger.warning(
            "tuning for %d threads with %d usable cores: threads that share a core are slow and "
            "time badly; lower --threads",
            target.host_threads,
            usable_cores(),
        )
    return measurer
