"""A `state_dir` in an object store. docs/formats.md describes its objects, and docs/architecture.md why it is safe."""

from kernelexec.state.bucket.records import TakenOverError
from kernelexec.state.bucket.session import BucketSession, Upload
from kernelexec.state.bucket.store import Bucket

__all__ = ["Bucket", "BucketSession", "TakenOverError", "Upload"]
