import sys

from xla_dash.cli import main

sys.exit(main())
