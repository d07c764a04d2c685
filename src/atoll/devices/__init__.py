"""Where models run. Everything that runs one imports this before it asks anything of the system."""

from atoll.system.support import require_linux

require_linux()
