from pathlib import Path

import pytest

from tests.support.server import is_decoding, planted, running_server, seeded_reply

PLANT = Path(__file__).with_name("fatal_prompt")


@pytest.mark.thorough
def test_a_request_that_keeps_killing_the_workers_fails_alone(tiny_model):
    fatal = {"prompt": [66] * 3, "stream": True}
    with running_server(tiny_model, environment=planted(PLANT)) as server:
        with server.send(**seeded_reply(2000)) as call:
            undisturbed = call.tokens()
        with server.send(**seeded_reply(2000)) as bystander:
            server.wait_for_request(is_decoding)
            with server.send(**fatal) as culprit:
                server.wait_for_log("Worker 0 exited with status 66")
                assert len(server.requests()) == 2
                assert bystander.tokens() == undisturbed
                error, _ = culprit.events()
        assert "crashed the workers 3 times" in error["error"]["message"]
        server.wait_for_log(r"(?s)crashed the workers.*The workers are back")
        assert server.send(**fatal).reply()[0] == 400
        assert server.log.count("exited with status 66") == 3
