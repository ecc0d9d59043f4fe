"""The time, in a form that outlasts the process."""

import time

from aliquot.model.share import Moment


def now(boot_id: str) -> Moment:
    return Moment(time.time_ns(), time.clock_gettime_ns(time.CLOCK_BOOTTIME), boot_id)
