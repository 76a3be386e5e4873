import sys

from agent_torch.cli.main import main

sys.exit(main())
