"""The only HTML that a browser gets from us. Whatever a cell made is in it as data."""

import html
from collections.abc import Iterable

from kernelexec.models import Image

# The chat shows the page in a frame, which stays low until it is told a height.
_REPORT_HEIGHT = """<script>
new ResizeObserver(() => parent.postMessage({type: "iframe:height", height: document.body.offsetHeight}, "*"))
  .observe(document.body)
</script>"""

# A frame's `srcdoc` inherits this, so a page can load nothing from elsewhere.
_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'; style-src 'unsafe-inline'; "
    "img-src data: blob:; font-src data:; media-src data: blob:; form-action 'none'"
)


def of_charts(images: Iterable[Image]) -> str:
    tags = "".join(f'<img alt="Chart" src="{html.escape(image.to_data_url())}">' for image in images)
    style = "body { margin: 0 } img { display: block; max-width: 100%; background: white }"
    return f"<!doctype html><style>{style}</style><body>{tags}{_REPORT_HEIGHT}"


def around(page: str) -> str:
    """Returns a page that shows an untrusted one in a sandboxed frame, which belongs to no site.

    Open WebUI serves this from its own site. A header would not do, since its settings can replace ours.
    """
    style = "body { margin: 0 } iframe { display: block; width: 100%; height: 100vh; border: 0 }"
    return (
        f'<!doctype html><meta http-equiv="Content-Security-Policy" content="{_POLICY}"><style>{style}</style>'
        f'<iframe sandbox="allow-scripts" srcdoc="{html.escape(page)}"></iframe>'
    )
