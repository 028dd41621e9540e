"""Making a fork wait."""

import os
import threading

# Held while the compiler or a parser is imported, and while LLVM works. A child would inherit their locks,
# without the thread that was to release them.
no_fork = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=no_fork.release
    )
