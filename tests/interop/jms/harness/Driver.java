import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;

/** Sends requests to the Python test that started this program, and waits for their completion. */
final class Driver {
    private static final BufferedReader RESPONSES = new BufferedReader(new InputStreamReader(System.in));

    static synchronized void sendRequest(String request) throws IOException {
        System.out.println("REQUEST " + request);
        Assertions.assertEqual("response to " + request, "done", RESPONSES.readLine());
    }

    /** Kills every process of the broker with SIGKILL, and starts it again on the same ports. */
    static void crashBroker() throws IOException {
        sendRequest("crash");
    }
}
