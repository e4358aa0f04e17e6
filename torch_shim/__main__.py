import sys

from torch_shim.cli import main

sys.exit(main())
