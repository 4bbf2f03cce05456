import javax.jms.*;
import javax.transaction.xa.XAException;
import javax.transaction.xa.XAResource;
import javax.transaction.xa.Xid;

/** XA edge cases: joining, suspending, read-only votes and protocol errors. */
class XaBranches extends Fixture {
    private final Xid xid = createXid("branch");

    @Case
    void emptyBranchVotesReadOnlyAndIsForgotten() throws Exception {
        XASession session = createXaSession();
        runInBranch(session, xid, () -> {});
        assertEqual("vote", XAResource.XA_RDONLY, session.getXAResource().prepare(xid));
        assertTrue(!isInDoubt(session.getXAResource(), xid), "a read-only branch is in doubt");
        XAException rejection = assertThrows(XAException.class, () -> session.getXAResource().commit(xid, false));
        assertEqual("error code", XAException.XAER_NOTA, rejection.errorCode);
    }

    @Case
    void durableSubscriberGetsARolledBackMessageOnceAfterReconnecting() throws Exception {
        XASession session = createXaSession("jms.clientID=" + id);
        MessageConsumer subscriber = session.createDurableSubscriber(topic, "s");
        send(topic, "a");
        runInBranch(session, xid, () -> expectMessages(subscriber, "a"));
        session.getXAResource().rollback(xid);
        disconnect(session);
        expectOnly(createSessionWithClientId(AUTO).createDurableSubscriber(topic, "s"), "a");
    }

    @Case
    void suspendedBranchResumesAfterAnotherHasCommitted() throws Exception {
        XASession session = createXaSession();
        XAResource resource = session.getXAResource();
        resource.start(xid, XAResource.TMNOFLAGS);
        send(session, queue, "first half");
        resource.end(xid, XAResource.TMSUSPEND);
        runInBranch(session, createXid("other"), () -> send(session, queue, "other"));
        resource.commit(createXid("other"), true);
        expectQueued(queue, "other");
        resource.start(xid, XAResource.TMRESUME);
        send(session, queue, "second half");
        resource.end(xid, XAResource.TMSUCCESS);
        resource.commit(xid, true);
        expectQueued(queue, "first half", "second half");
    }

    @Case
    void secondConnectionJoinsABranch() throws Exception {
        send(queue, "order");
        Queue output = createQueue("output");
        XASession first = createXaSession();
        XASession second = createXaSession();
        assertTrue(first.getXAResource().isSameRM(second.getXAResource()), "one broker looks like two resource managers");
        runInBranch(first, xid, () -> send(first, output, "from first"));
        MessageConsumer consumer = second.createConsumer(queue);
        second.getXAResource().start(xid, XAResource.TMJOIN);
        expectMessages(consumer, "order");
        send(second, output, "from second");
        second.getXAResource().end(xid, XAResource.TMSUCCESS);
        assertEqual("vote", XAResource.XA_OK, first.getXAResource().prepare(xid));
        first.getXAResource().commit(xid, false);
        disconnect(second);
        expectOnlyInAnyOrder(createConsumer(output), "from first", "from second");
        expectQueued(queue);
    }

    @Case
    void repeatedPrepareVotesTheSame() throws Exception {
        XASession session = createXaSession();
        runInBranch(session, xid, () -> send(session, queue, "a"));
        assertEqual("vote", XAResource.XA_OK, session.getXAResource().prepare(xid));
        assertEqual("vote", XAResource.XA_OK, session.getXAResource().prepare(xid));
        session.getXAResource().commit(xid, false);
        expectQueued(queue, "a");
    }

    @Case
    void twoPhaseCommitWithoutPrepareIsAProtocolError() throws Exception {
        XASession session = createXaSession();
        runInBranch(session, xid, () -> send(session, queue, "a"));
        XAException rejection = assertThrows(XAException.class, () -> session.getXAResource().commit(xid, false));
        assertEqual("error code", XAException.XAER_PROTO, rejection.errorCode);
        expectQueued(queue);
    }

    @Case
    void rollbackOfAnUnknownBranchReportsXaerNota() throws Exception {
        XAResource resource = createXaSession().getXAResource();
        assertEqual("error code", XAException.XAER_NOTA, assertThrows(XAException.class, () -> resource.rollback(xid)).errorCode);
    }

    @Case
    void branchThatWasNotPreparedEndsWithItsConnection() throws Exception {
        send(queue, "order");
        Proxy proxy = startProxy();
        XASession session = createXaSession(proxy.getPort());
        MessageConsumer consumer = session.createConsumer(queue);
        runInBranch(session, xid, () -> expectMessages(consumer, "order"));
        proxy.disconnect();
        assertEqual("JMSRedelivered", true, expectMessages(createConsumer(queue), "order").getJMSRedelivered());
    }

    @Case
    void preparedReceiveIsHeldUntilAnotherConnectionRollsItBack() throws Exception {
        send(queue, "order");
        XASession session = createXaSession();
        MessageConsumer consumer = session.createConsumer(queue);
        runInBranch(session, xid, () -> expectMessages(consumer, "order"));
        session.getXAResource().prepare(xid);
        disconnect(session);
        MessageConsumer successor = createConsumer(queue);
        expectNothing(successor);
        createXaSession().getXAResource().rollback(xid);
        expectMessages(successor, "order");
    }

    @Case
    void rolledBackReceiveIsRedeliveredToTheSameConsumer() throws Exception {
        send(queue, "order");
        XASession session = createXaSession();
        MessageConsumer consumer = session.createConsumer(queue);
        runInBranch(session, xid, () -> expectMessages(consumer, "order"));
        session.getXAResource().prepare(xid);
        session.getXAResource().rollback(xid);
        runInBranch(session, createXid("retry"), () -> expectOnly(consumer, "order"));
        session.getXAResource().commit(createXid("retry"), true);
        disconnect(session);
        expectQueued(queue);
    }

    @Case
    void consumerClosedBeforeTheCommitStillConsumes() throws Exception {
        send(queue, "a", "b");
        XASession session = createXaSession();
        runInBranch(session, xid, () -> {
            MessageConsumer consumer = session.createConsumer(queue);
            expectMessages(consumer, "a");
            consumer.close();
        });
        session.getXAResource().prepare(xid);
        session.getXAResource().commit(xid, false);
        expectQueued(queue, "b");
    }
}
