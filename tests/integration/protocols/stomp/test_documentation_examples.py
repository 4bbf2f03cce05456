"""The examples in docs/stomp.md and docs/messaging.md."""

import re
from contextlib import closing

from tests.support.broker import RunningBroker
from tests.support.paths import REPOSITORY_ROOT
from tests.support.stomp_socket_client import StompConnectionFactory


def read_example(page, language):
    [text] = re.findall(rf"```{language}\n(.*?)```", (REPOSITORY_ROOT / "docs" / page).read_text(), re.DOTALL)
    return text


def test_stomp_example_receives_its_message(shared_broker, name, capsys):
    exec(read_example("stomp.md", "python").replace("61613", str(shared_broker.stomp_port)).replace("orders", name), {})
    assert capsys.readouterr().out == "hello\n"


def test_messaging_example_forwards_by_selector(tmp_path):
    running = RunningBroker(tmp_path, workers=1, config=read_example("messaging.md", "toml"))
    with running, closing(StompConnectionFactory(running.stomp_port)) as broker:
        auditor = broker.create_consumer("VirtualTopicConsumers.A.audit")
        for region in ("us", "eu"):
            auditor.send("intake", region, {"region": region})
        assert (auditor.receive_texts(2), broker.browse("orders.eu")) == (["us", "eu"], ["eu"])
