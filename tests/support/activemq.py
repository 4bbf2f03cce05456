"""Runs a real ActiveMQ broker, with the network connector from the manual."""

import os
import re
import socket
import subprocess
from contextlib import closing, contextmanager

from tests.support.broker import wait_until
from tests.support.discovery import JAVA_COMMAND, read_code_blocks
from tests.support.paths import REPOSITORY_ROOT
from tests.support.stomp_socket_client import StompConnectionFactory

PEER_SCRIPT = REPOSITORY_ROOT / "scripts" / "benchmarks" / "peer"
ACTIVEMQ_PORT, ACTIVEMQ_STOMP_PORT = 61_616, 61_613
ACTIVEMQ_XML_TEMPLATE = f"""
<beans xmlns="http://www.springframework.org/schema/beans" xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance"
       xsi:schemaLocation="http://www.springframework.org/schema/beans
           http://www.springframework.org/schema/beans/spring-beans.xsd
           http://activemq.apache.org/schema/core http://activemq.apache.org/schema/core/activemq-core.xsd">
  <broker xmlns="http://activemq.apache.org/schema/core" brokerName="old" useJmx="false" dataDirectory="DATA"
          schedulerSupport="true" populateJMSXUserID="true">
    ELEMENTS
    <persistenceAdapter><kahaDB directory="DATA" journalMaxFileLength="1mb"/></persistenceAdapter>
    <transportConnectors>
      <transportConnector uri="tcp://0.0.0.0:{ACTIVEMQ_PORT}" discoveryUri="multicast://default"/>
      <transportConnector uri="stomp://127.0.0.1:{ACTIVEMQ_STOMP_PORT}"/>
    </transportConnectors>
  </broker>
</beans>
"""
LOG4J_PROPERTIES = """
log4j.rootLogger=INFO, console
log4j.appender.console=org.apache.log4j.ConsoleAppender
log4j.appender.console.layout=org.apache.log4j.SimpleLayout
"""


@contextmanager
def run_activemq(host, directory, elements):
    """Yield a STOMP connection factory. ActiveMQ sends multicast, so call this inside a test network namespace."""
    config = directory / "activemq.xml"
    config.write_text(ACTIVEMQ_XML_TEMPLATE.replace("DATA", str(directory / "old")).replace("ELEMENTS", elements))
    (directory / "log4j.properties").write_text(LOG4J_PROPERTIES)
    options = [*JAVA_COMMAND[1:], f"-Dlog4j.configuration=file:{directory}/log4j.properties"]
    environment = os.environ | {"ACTIVEMQ_OPTS": " ".join(options)}
    with (directory / "activemq.log").open("wb") as log:
        command = [PEER_SCRIPT, "activemq", directory, str(ACTIVEMQ_PORT), config]
        process = host.start(command, env=environment, stdout=log, stderr=subprocess.STDOUT)

    def is_listening():
        assert process.poll() is None, (directory / "activemq.log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", ACTIVEMQ_STOMP_PORT)) == 0

    wait_until(is_listening, "ActiveMQ's start")
    with closing(StompConnectionFactory(ACTIVEMQ_STOMP_PORT)) as clients:
        yield clients


def build_connector_xml(name, broker, child_elements="", with_credentials=True):
    text = re.search(r"<networkConnector .*?/>", read_code_blocks("draining.md", "xml")[0], re.DOTALL)[0]
    text = text.replace("drain", name).replace("tcp://zbroker:61616", broker.uri).replace("=2000", "=100")
    text = text if with_credentials else re.sub(r'(userName|password)=".*?"', "", text)
    return f"{text[:-2]}>{child_elements}</networkConnector>"
