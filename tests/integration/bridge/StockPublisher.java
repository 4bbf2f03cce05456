import javax.jms.MapMessage;
import javax.jms.Session;
import org.apache.activemq.ActiveMQConnectionFactory;

/** Publishes one price over each URI that it is given, with the URI's scheme for the stock. */
public class StockPublisher {
    public static void main(String[] uris) throws Exception {
        for (String uri : uris) {
            var connection = new ActiveMQConnectionFactory(uri).createConnection("ann", "hunter2");
            var session = connection.createSession(false, Session.AUTO_ACKNOWLEDGE);
            MapMessage quote = session.createMapMessage();
            quote.setString("stock", uri.split(":")[0]);
            quote.setDouble("price", 65.71);
            session.createProducer(session.createTopic("STOCKS.JAVA")).send(quote);
            connection.close();
        }
        System.exit(0);
    }
}
