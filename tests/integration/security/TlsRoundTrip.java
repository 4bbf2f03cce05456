import javax.jms.*;
import org.apache.activemq.ActiveMQConnectionFactory;

/** Prints the JMSXUserID of a received message, and the error of an unauthorized send. */
public class TlsRoundTrip {
    public static void main(String[] arguments) throws Exception {
        Connection connection = new ActiveMQConnectionFactory(arguments[0]).createConnection();
        try {
            connection.start();
            Session session = connection.createSession(false, Session.AUTO_ACKNOWLEDGE);
            Queue queue = session.createTemporaryQueue();
            session.createProducer(queue).send(session.createTextMessage("x".repeat(300_000)));
            TextMessage message = (TextMessage) session.createConsumer(queue).receive(30_000);
            System.out.println(message.getStringProperty("JMSXUserID") + " " + message.getText().length());
            session.createProducer(session.createQueue("forbidden"));
        } catch (JMSSecurityException error) {
            System.out.println(error.getMessage());
        } finally {
            connection.close();
        }
    }
}
