from fastapi import FastAPI

from kernelexec.servers.http.service import Service
from kernelexec.servers.http.views import View


def make_view(service: Service) -> View:
    return View("native", FastAPI(), lambda request: True, lambda request: "", str)
