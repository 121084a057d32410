"""For ``torchrun -m fw_plugins`` and ``python -m fw_plugins``."""

from fw_plugins.cli.main import main

raise SystemExit(main())
