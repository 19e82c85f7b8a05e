"""What the bridge adds for a kernel that runs R."""

from __future__ import annotations

from collections.abc import Iterable

from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers.kernelspec.dialect import Dialect, outcome

# This takes back the last call's variables and sets the next one's. It uses nothing that a cell can have replaced.
_SET_ENVIRONMENT = """base::evalq({{
  old <- getOption("kernelexec.replaced")
  if (length(old)) Sys.unsetenv(names(old))
  if (any(!is.na(old))) do.call(Sys.setenv, as.list(old[!is.na(old)]))
  new <- c({values})
  names(new) <- c({names})
  options(kernelexec.replaced = if (length(new)) Sys.getenv(names(new), NA, names = TRUE))
  if (length(new)) do.call(Sys.setenv, as.list(new))
}}, base::new.env(parent = base::baseenv()))"""


class RDialect(Dialect):
    _has_call_environment = False

    def _execute(self, request: Message) -> Message:
        # Taking them back before the next cell, not after this one, keeps this cell's interrupt away from that.
        if (env := request["env"]) or self._has_call_environment:
            self._has_call_environment = True
            code = _SET_ENVIRONMENT.format(names=_strings(env), values=_strings(env.values()))
            if failed := outcome(self._run(code, silent=True)):
                return failed
            self._has_call_environment = bool(env)
        return outcome(self._run(request["code"]))


def _strings(texts: Iterable[str]) -> str:
    """Returns R strings in which every byte is escaped."""
    return ", ".join('"' + "".join(f"\\x{byte:02x}" for byte in text.encode()) + '"' for text in texts)
