import sys

from jdist._cli.main import main

sys.exit(main())
