import sys

from gpu_prep.cli import main

sys.exit(main())
