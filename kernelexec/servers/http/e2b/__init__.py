from fastapi import FastAPI

from kernelexec.servers.http.service import Service
from kernelexec.servers.http.views import View


def make_view(service: Service) -> View:
    return View("e2b", FastAPI(), lambda request: False, lambda request: "", str)
