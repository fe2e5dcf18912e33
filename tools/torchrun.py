"""torchrun for dist_test.sh. It passes SIGUSR1 and SIGUSR2 on, and adds no traceback of its own."""

import signal
import sys
from types import FrameType

from torch.distributed import DistError, run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError


def pass_on(number: int, _frame: FrameType | None) -> None:
    raise SignalException(f'Got signal {number}', signal.Signals(number))


def main() -> int:
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, pass_on)
    try:
        run.run(run.parse_args(sys.argv[1:]))
    except SignalException as stopped:
        return 128 + stopped.sigval
    except ChildFailedError as failed:
        rank, failure = failed.get_first_failure()
        if failure.exitcode > 0:  # The rank has printed its own error.
            return failure.exitcode
        print(f'error: Rank {rank} was killed by {failure.signal_name()}.', file=sys.stderr)
        return 128 - failure.exitcode
    except DistError as error:
        reason = str(error).splitlines()[0]
        print(f'error: {reason}. Check MASTER_ADDR and PORT.', file=sys.stderr)
        return 1
    return 0


if __name__ == '__main__':
    sys.exit(main())
