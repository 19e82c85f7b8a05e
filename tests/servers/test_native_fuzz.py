"""Requests made up from the OpenAPI document."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from servers.serving import running_server

EXAMPLES = 8
QUICK = settings(
    max_examples=EXAMPLES,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)


@pytest.mark.slow
def test_no_request_gets_a_5xx():
    with running_server("--max-timeout", 2, "--max-sessions", 4) as server, server.client() as api:
        schema = schemathesis.openapi.from_dict(api.get("/v1/openapi.json").json())
        statuses = set()

        def send(case, is_known):
            if "session" in (case.path_parameters or {}) and is_known:
                api.post("/v1/sessions", json={"session_id": "known"})
                case.path_parameters["session"] = "known"
            response = case.call(base_url=server.url, headers={"Authorization": f"Bearer {server.token}"})
            statuses.add(response.status_code)
            assert response.status_code < 500, response.text

        for found in schema.get_all_operations():
            operation = found.ok()
            modes = list(schemathesis.GenerationMode)
            if operation.path.endswith("/install"):
                # A made-up name would be looked up at a package index, so this route gets no session that exists.
                cases, is_known = operation.as_strategy().map(_without_query), st.just(False)
            else:
                cases = st.one_of(operation.as_strategy(generation_mode=mode) for mode in modes)
                is_known = st.sampled_from([True, True, False])
            QUICK(given(cases, is_known)(send))()
        assert statuses >= {200, 201, 204, 400, 404}


def _without_query(case):
    case.query, case.path_parameters = {}, {"session": "never-made"}
    return case
