"""Transactions over sends and acknowledgements."""


def test_sends_are_delivered_only_on_commit(broker, client, queue):
    consumer = broker.create_consumer(queue)
    transaction = client.begin()
    client.send_all(queue, ["a", "b"], transaction)
    client.send(queue, "outside")
    assert consumer.receive().text == "outside"
    client.commit(transaction)
    assert consumer.receive_texts(2) == ["a", "b"]


def test_abort_discards_sends(broker, client, queue):
    transaction = client.begin()
    client.send(queue, "aborted", transaction)
    client.abort(transaction)
    assert broker.drain_queue(queue) == []


def test_commit_makes_an_ack_final(broker, client, queue):
    client.send_all(queue, ["a", "b"])
    client.subscribe(queue, ack="client")
    transaction = client.begin()
    client.ack(client.receive_messages(2)[0], transaction)
    client.commit(transaction)
    client.disconnect()
    assert broker.drain_queue(queue) == ["b"]


def test_abort_cancels_an_ack(broker, client, queue):
    client.send(queue, "a")
    client.subscribe(queue, ack="client-individual")
    transaction = client.begin()
    client.ack(client.receive(), transaction)
    client.abort(transaction)
    client.disconnect()
    assert broker.drain_queue(queue) == ["a"]


def test_disconnect_aborts_open_sends_and_acks(broker, client, queue):
    client.send(queue, "input")
    client.subscribe(queue, ack="client")
    transaction = client.begin()
    client.ack(client.receive(), transaction)
    client.send(f"{queue}.out", "output", transaction)
    client.disconnect()
    assert broker.drain_queue(queue) == ["input"]
    assert broker.drain_queue(f"{queue}.out") == []
