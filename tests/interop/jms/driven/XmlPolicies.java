import javax.jms.*;
import org.apache.activemq.advisory.AdvisorySupport;
import org.apache.activemq.command.ActiveMQQueue;
import org.apache.activemq.command.ActiveMQTopic;

/** The policies and plugins of XmlPolicies.xml, as the Java client observes them. */
class XmlPolicies extends Fixture {
    private static final String NO_REDELIVERY = "jms.redeliveryPolicy.maximumRedeliveries=0";

    private void expectDeadLetter(Session session, MessageConsumer consumer, Destination source, String deadLetterQueue)
            throws JMSException {
        send(source, createTextMessage("a"), DeliveryMode.NON_PERSISTENT, Message.DEFAULT_PRIORITY, 0);
        expectMessages(consumer, "a");
        session.rollback();
        expectQueued(new ActiveMQQueue(deadLetterQueue), "a");
    }

    @Case
    void rejectedQueueMessageGoesToThePrefixedQueue() throws Exception {
        Queue source = createQueue("rejected");
        Session session = createSession(NO_REDELIVERY, TRANSACTED);
        expectDeadLetter(session, session.createConsumer(source), source, "Dead." + source.getQueueName());
    }

    @Case
    void rejectedTopicMessageGoesToTheQueueOfItsTopic() throws Exception {
        Topic source = createTopic("rejected");
        Session session = createSession(NO_REDELIVERY, TRANSACTED);
        expectDeadLetter(session, session.createConsumer(source), source, "ActiveMQ.DLQ.Topic." + source.getTopicName());
    }

    @Case
    void rejectedDurableMessageGoesToTheQueueOfItsSubscription() throws Exception {
        Topic source = createTopic("rejected");
        Session session = createSession(NO_REDELIVERY + "&jms.clientID=" + id, TRANSACTED);
        expectDeadLetter(session, session.createDurableSubscriber(source, source.toString()), source,
                "ActiveMQ.DLQ.Topic." + source.getTopicName() + "." + id + ":" + source);
    }

    @Case
    void rollbackKeepsTheOrderOfMessagesThatSuccessiveConsumersPulled() throws Exception {
        Queue source = createQueue("pulled");
        send(source, "a", "b", "c", "d");
        Session session = createSession(NO_REDELIVERY_DELAY, TRANSACTED);
        MessageConsumer first = session.createConsumer(source);
        expectMessages(first, "a", "b");
        first.close();
        MessageConsumer second = session.createConsumer(source);
        expectMessages(second, "c", "d");
        session.rollback();
        second.close();
        expectOnly(session.createConsumer(source), "a", "b", "c", "d");
    }

    @Case
    void backlogAboveTheMemoryLimitIsDeliveredOnce() throws Exception {
        Queue source = createQueue("paged");
        String[] bodies = createNumberedBodies(0, 500);
        Session session = createSession(TRANSACTED);
        send(session, source, bodies);
        session.commit();
        expectQueued(source, bodies);
    }

    @Case
    void stalledSubscriberDoesNotDelayAnother() throws Exception {
        Topic source = createTopic("bounded");
        createConsumer(source);
        MessageConsumer subscriber = createConsumer(source);
        for (String body : createNumberedBodies(0, 40)) {
            send(source, body);
            expectMessages(subscriber, body);
        }
    }

    @Case
    void advisoriesOfATemporaryQueueUseTheTopicsThatTheClientExpects() throws Exception {
        Session session = createSession();
        Destination temporary = session.createTemporaryQueue();
        MessageConsumer opened = createConsumer(AdvisorySupport.getConsumerAdvisoryTopic(temporary));
        MessageConsumer delivered = createConsumer(AdvisorySupport.getMessageDeliveredAdvisoryTopic(temporary));
        MessageConsumer consumed = createConsumer(AdvisorySupport.getMessageConsumedAdvisoryTopic(temporary));
        send(session, temporary, "a");
        expectMessages(session.createConsumer(temporary), "a");
        receiveNext(opened);
        receiveNext(delivered);
        receiveNext(consumed);
    }

    @Case
    void temporaryQueueAtItsMemoryLimitReportsItselfAndItsProducer() throws Exception {
        Session session = createSession();
        Destination temporary = session.createTemporaryQueue();
        MessageConsumer full = createConsumer(AdvisorySupport.getFullAdvisoryTopic(temporary));
        MessageConsumer fast = createConsumer(AdvisorySupport.getFastProducerAdvisoryTopic(temporary));
        send(session, temporary, createNumberedBodies(0, 200));
        receiveNext(full);
        receiveNext(fast);
    }

    @Case
    void mirrorReachesSubscribersAndVirtualTopicQueues() throws Exception {
        String mirror = "VirtualTopic.Mirror." + queue.getQueueName();
        MessageConsumer subscriber = createConsumer(new ActiveMQTopic(mirror));
        MessageConsumer virtualConsumer = createConsumer(new ActiveMQQueue("Consumer.A." + mirror));
        send(queue, "a");
        expectOnly(subscriber, "a");
        expectOnly(virtualConsumer, "a");
        expectQueued(queue, "a");
    }

    @Case
    void selectorCacheKeepsMessagesForAnAbsentConsumer() throws Exception {
        Queue source = new ActiveMQQueue("Consumer.A.VirtualTopic." + id);
        Session session = createSession();
        session.createConsumer(source, "size = 1");
        disconnect(session);
        send(new ActiveMQTopic("VirtualTopic." + id), createTextMessage("a", "size", 1));
        expectOnly(createSession().createConsumer(source, "size = 1"), "a");
    }
}
