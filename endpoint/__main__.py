import sys

from endpoint.cli import main

sys.exit(main())
