"""The command line, as `torchrig` or `python -m torchrig`. Only exporting is done in Python."""

import sys
from typing import NoReturn


def main() -> NoReturn:
    if sys.argv[1:2] == ["export"]:
        from torchrig import export_command

        export_command.prepare_process()
        sys.exit(export_command.run(sys.argv[2:]))

    from torchrig.native import become_command

    become_command(sys.argv[1:])


if __name__ == "__main__":
    main()
