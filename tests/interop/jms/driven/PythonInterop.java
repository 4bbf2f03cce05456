import java.util.List;
import java.util.Map;
import javax.jms.*;

/** Message exchange between JMS and the Python client. The Python half of each case is in test_jms.py. */
class PythonInterop extends Fixture {
    private static final String TEXT = "héllo 😀 \0";

    @Case
    void jmsMessagesReachPython() throws Exception {
        Session session = getSenderSession();
        BytesMessage bytes = session.createBytesMessage();
        bytes.writeBytes(new byte[] {0, 1, -1});
        MapMessage map = session.createMapMessage();
        map.setString("text", TEXT);
        map.setLong("number", 1L << 40);
        map.setBytes("bytes", new byte[] {7});
        send(queue, createTextMessage(TEXT, "short", (short) 7, "float", 1.5f, "flag", true, "emoji", TEXT), bytes, map);
        send(queue, session.createObjectMessage("opaque"));
        send(createSession("jms.useCompression=true"), queue, TEXT.repeat(100));
        Driver.sendRequest("receive " + queue.getQueueName());
    }

    @Case
    void pythonMessagesReachJms() throws Exception {
        Driver.sendRequest("send " + queue.getQueueName());
        MessageConsumer consumer = createConsumer(queue);
        Message text = expectMessages(consumer, TEXT);
        Map<String, Object> properties = Map.of("small", 7, "big", 1L << 40, "ratio", 1.5, "flag", true, "emoji", TEXT);
        for (var entry : properties.entrySet()) {
            assertEqual(entry.getKey(), entry.getValue(), text.getObjectProperty(entry.getKey()));
        }
        assertEqual("bytes", new byte[] {0, 1, -1}, readBodyBytes(receiveNext(consumer)));
        MapMessage map = castMessage(MapMessage.class, receiveNext(consumer));
        assertEqual("text", TEXT, map.getString("text"));
        assertEqual("nested", List.of(1, TEXT), map.getObject("nested"));
    }
}
