import signal
import sys

from .check import main

signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the running stage is ended too.
try:
    sys.exit(main())
except KeyboardInterrupt:
    sys.exit(130)
