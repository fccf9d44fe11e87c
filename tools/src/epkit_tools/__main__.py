import sys

from epkit_tools._launcher import main

sys.exit(main())
