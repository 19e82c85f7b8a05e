"""Tells the model when a library tries to open a chart in a browser, which would otherwise do nothing."""

from __future__ import annotations

from typing import Any

from kernelexec_kernel.workers.python import imports, notices


def install() -> None:
    imports.after_import("webbrowser", _replace_browsers)


def _replace_browsers(webbrowser: Any) -> None:
    class NoBrowser(webbrowser.BaseBrowser):  # type: ignore[misc]
        def open(self, url: str, new: int = 0, autoraise: bool = True) -> bool:
            notices.add(
                "There is no browser here, so a page was not shown. Save it as an .html file in the working directory "
                "for the user, or draw the chart with Matplotlib to see it."
            )
            return True

    browser = NoBrowser()
    webbrowser.get = lambda using=None: browser
    webbrowser.open = browser.open
