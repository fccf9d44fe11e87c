import sys

from epkit_tools.cli import main

sys.exit(main())
