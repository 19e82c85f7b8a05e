"""A chart as data, for a model that cannot see images."""

from kernelexec.models.base import Model


class Chart(Model):
    type: str
    title: str | None = None

    def summary(self) -> str:
        return f"{self.type} chart"
