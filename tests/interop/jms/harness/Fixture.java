import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Deque;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.UUID;
import java.util.concurrent.ConcurrentLinkedDeque;
import java.util.stream.IntStream;
import javax.jms.*;
import javax.transaction.xa.XAException;
import javax.transaction.xa.XAResource;
import javax.transaction.xa.Xid;
import org.apache.activemq.ActiveMQConnection;
import org.apache.activemq.ActiveMQConnectionFactory;
import org.apache.activemq.ActiveMQSession;
import org.apache.activemq.ActiveMQXAConnectionFactory;
import org.apache.activemq.command.ActiveMQQueue;
import org.apache.activemq.command.ActiveMQTopic;
import org.apache.activemq.command.XATransactionId;

/** Base class of the cases: provides unique destination names, and connections that are closed after the case.
 * Every {@code createSession} method opens a new connection; {@code options} is the query of the broker URL. */
abstract class Fixture extends Assertions {
    static final String HOST = "127.0.0.1";
    static final int AUTO = Session.AUTO_ACKNOWLEDGE;
    static final int CLIENT = Session.CLIENT_ACKNOWLEDGE;
    static final int DUPS_OK = Session.DUPS_OK_ACKNOWLEDGE;
    static final int INDIVIDUAL = ActiveMQSession.INDIVIDUAL_ACKNOWLEDGE;
    static final int TRANSACTED = Session.SESSION_TRANSACTED;
    static final String NO_REDELIVERY_DELAY =
            "jms.redeliveryPolicy.initialRedeliveryDelay=0&jms.redeliveryPolicy.redeliveryDelay=0";
    /** Stops the client from discarding expired messages itself, which leaves that to the broker. */
    static final String NO_CLIENT_EXPIRY = "jms.consumerExpiryCheckEnabled=false";

    static int openWirePort;
    static int stompPort;

    final String id = "jms" + UUID.randomUUID().toString().replace("-", "");
    final ActiveMQQueue queue = createQueue("queue");
    final ActiveMQTopic topic = createTopic("topic");

    private final Deque<AutoCloseable> resources = new ConcurrentLinkedDeque<>();
    private Session sender;
    private MessageProducer senderProducer;

    // Names and payloads

    ActiveMQQueue createQueue(String name) {
        return new ActiveMQQueue(id + "." + name);
    }

    ActiveMQTopic createTopic(String name) {
        return new ActiveMQTopic(id + "." + name);
    }

    Xid createXid(String branch) {
        var xid = new XATransactionId();
        xid.setFormatId(4711);
        xid.setGlobalTransactionId(id.getBytes(StandardCharsets.US_ASCII));
        xid.setBranchQualifier(branch.getBytes(StandardCharsets.US_ASCII));
        return xid;
    }

    /** The bodies "from", "from + 1", ... up to but excluding "to". */
    static String[] createNumberedBodies(int from, int to) {
        return IntStream.range(from, to).mapToObj(Integer::toString).toArray(String[]::new);
    }

    static byte[] createRandomBytes(int length) {
        byte[] bytes = new byte[length];
        new Random(length).nextBytes(bytes);
        return bytes;
    }

    static byte[] readBodyBytes(Message message) throws JMSException {
        BytesMessage source = castMessage(BytesMessage.class, message);
        byte[] bytes = new byte[(int) source.getBodyLength()];
        source.readBytes(bytes);
        return bytes;
    }

    // Connections

    ActiveMQConnection connect(String options) throws JMSException {
        return open(new ActiveMQConnectionFactory(buildUrl(openWirePort, options)));
    }

    ActiveMQConnection connect(Proxy proxy, String options) throws JMSException {
        return open(new ActiveMQConnectionFactory(buildUrl(proxy.getPort(), options)));
    }

    ActiveMQConnection connectWithFailover(Proxy proxy, String options) throws JMSException {
        return connectWithFailover(proxy.getPort(), options);
    }

    ActiveMQConnection connectWithFailover(String options) throws JMSException {
        return connectWithFailover(openWirePort, options);
    }

    private ActiveMQConnection connectWithFailover(int port, String options) throws JMSException {
        return open(new ActiveMQConnectionFactory("failover:(" + buildUrl(port, "") + ")"
                + "?initialReconnectDelay=50&useExponentialBackOff=false&maxReconnectAttempts=600"
                + "&updateURIsSupported=false&reconnectSupported=false" + (options.isEmpty() ? "" : "&" + options)));
    }

    Session createSession() throws JMSException {
        return createSession("", AUTO);
    }

    Session createSession(int mode) throws JMSException {
        return createSession("", mode);
    }

    Session createSession(String options) throws JMSException {
        return createSession(options, AUTO);
    }

    Session createSession(String options, int mode) throws JMSException {
        return createSession(connect(options), mode);
    }

    static Session createSession(Connection connection, int mode) throws JMSException {
        return connection.createSession(mode == TRANSACTED, mode);
    }

    /** A session whose connection has this case's client id, as durable subscribers need. */
    Session createSessionWithClientId(int mode) throws JMSException {
        return createSession("jms.clientID=" + id, mode);
    }

    XASession createXaSession() throws JMSException {
        return createXaSession(openWirePort);
    }

    XASession createXaSession(int port) throws JMSException {
        return createXaSession(port, NO_REDELIVERY_DELAY);
    }

    XASession createXaSession(String options) throws JMSException {
        return createXaSession(openWirePort, options);
    }

    private XASession createXaSession(int port, String options) throws JMSException {
        var factory = new ActiveMQXAConnectionFactory(buildUrl(port, options));
        return ((XAConnection) open(factory)).createXASession();
    }

    /** Closes the session's connection; the broker has then seen all that was sent on it. */
    static void disconnect(Session session) throws JMSException {
        ((ActiveMQSession) session).getConnection().close();
    }

    Proxy startProxy() throws IOException {
        return closeLater(new Proxy(HOST, openWirePort));
    }

    StompClient connectStomp() throws IOException {
        StompClient client = closeLater(new StompClient(HOST, stompPort));
        client.connect();
        return client;
    }

    private static String buildUrl(int port, String options) {
        return "tcp://" + HOST + ":" + port + (options.isEmpty() ? "" : "?" + options);
    }

    private ActiveMQConnection open(ActiveMQConnectionFactory factory) throws JMSException {
        factory.setTrustedPackages(List.of("java.lang", "java.util"));
        var connection = (ActiveMQConnection) factory.createConnection();
        resources.push(connection::close);
        connection.start();
        return connection;
    }

    private <T extends AutoCloseable> T closeLater(T resource) {
        resources.push(resource);
        return resource;
    }

    void closeAll() {
        for (AutoCloseable resource : resources) {
            try {
                resource.close();
            } catch (Exception ignored) {
                // The result is already recorded, and some cases break their connections deliberately.
            }
        }
    }

    // Sending. Unless a session is given, each send returns once the broker has confirmed it.

    Session getSenderSession() throws JMSException {
        if (sender == null) {
            sender = createSession("jms.alwaysSyncSend=true");
            senderProducer = sender.createProducer(null);
        }
        return sender;
    }

    /** A text message with properties (name, value, name, value, ...), marked as coming from this case. */
    TextMessage createTextMessage(String body, Object... properties) throws JMSException {
        TextMessage message = getSenderSession().createTextMessage(body);
        message.setStringProperty("origin", id);
        for (int i = 0; i < properties.length; i += 2) {
            message.setObjectProperty((String) properties[i], properties[i + 1]);
        }
        return message;
    }

    void send(Destination destination, Message message, int deliveryMode, int priority, long timeToLive)
            throws JMSException {
        getSenderSession();
        senderProducer.send(destination, message, deliveryMode, priority, timeToLive);
    }

    void send(Destination destination, Message... messages) throws JMSException {
        for (Message message : messages) {
            send(destination, message, DeliveryMode.PERSISTENT, Message.DEFAULT_PRIORITY, 0);
        }
    }

    void send(Destination destination, String... bodies) throws JMSException {
        for (String body : bodies) {
            send(destination, createTextMessage(body));
        }
    }

    void send(Session session, Destination destination, String... bodies) throws JMSException {
        MessageProducer producer = session.createProducer(destination);
        for (String body : bodies) {
            producer.send(createTextMessage(body));
        }
        producer.close();
    }

    // Receiving

    MessageConsumer createConsumer(Destination destination) throws JMSException {
        return createSession().createConsumer(destination);
    }

    /** A consumer of those messages on the dead-letter queue that this case made with {@link #createTextMessage}. */
    MessageConsumer createDeadLetterConsumer() throws JMSException {
        return createSession().createConsumer(new ActiveMQQueue("ActiveMQ.DLQ"), "origin = '" + id + "'");
    }

    /** Drains the duplicates that a failover client suppresses and dead-letters, so that they do not accumulate. */
    void discardDeadLetters() throws JMSException {
        MessageConsumer consumer = createDeadLetterConsumer();
        while (consumer.receive(IDLE_TIMEOUT_MS) != null) {
            // Receiving acknowledges the message.
        }
    }

    /** Checks that a new consumer gets exactly these messages from the queue, which it leaves empty. */
    void expectQueued(Queue source, String... bodies) throws JMSException {
        Session session = createSession();
        expectOnly(session.createConsumer(source), bodies);
        disconnect(session);
    }

    /** Publishes to one subscriber per selector, and checks the space-separated bodies that each must get. */
    void expectSelections(Action publish, Map<String, String> bodiesBySelector) throws Exception {
        Session session = createSession();
        Map<String, MessageConsumer> subscribers = new HashMap<>();
        for (String selector : bodiesBySelector.keySet()) {
            subscribers.put(selector, session.createConsumer(topic, selector));
        }
        publish.run();
        Thread.sleep(IDLE_TIMEOUT_MS);
        for (var entry : bodiesBySelector.entrySet()) {
            MessageConsumer subscriber = subscribers.get(entry.getKey());
            int expectedCount = entry.getValue().isEmpty() ? 0 : entry.getValue().split(" ").length;
            List<String> bodies = new ArrayList<>();
            for (Message message; (message = subscriber.receive(bodies.size() < expectedCount ? TIMEOUT_MS : 1)) != null; ) {
                bodies.add(getBody(message));
            }
            assertEqual("selected by " + entry.getKey(), entry.getValue(), String.join(" ", bodies));
        }
    }

    // XA

    static void runInBranch(XASession session, Xid xid, Action work) throws Exception {
        session.getXAResource().start(xid, XAResource.TMNOFLAGS);
        work.run();
        session.getXAResource().end(xid, XAResource.TMSUCCESS);
    }

    static boolean isInDoubt(XAResource resource, Xid xid) throws XAException {
        for (Xid prepared : resource.recover(XAResource.TMSTARTRSCAN | XAResource.TMENDRSCAN)) {
            if (new XATransactionId(prepared).equals(xid)) {
                return true;
            }
        }
        return false;
    }
}
