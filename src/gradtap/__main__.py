"""`python -m gradtap`."""

import sys

from gradtap.cli import main

sys.exit(main())
