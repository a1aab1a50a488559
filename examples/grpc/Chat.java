// Streams a chat over gRPC. run-java.sh builds and runs it.

import io.grpc.ManagedChannel;
import io.grpc.ManagedChannelBuilder;
import io.grpc.Metadata;
import io.grpc.stub.MetadataUtils;
import java.util.concurrent.TimeUnit;
import ltserve.v1.ChatRequest;
import ltserve.v1.InferenceGrpc;
import ltserve.v1.Message;

public class Chat {
  public static void main(String[] args) {
    Metadata key = new Metadata();
    key.put(
        Metadata.Key.of("authorization", Metadata.ASCII_STRING_MARSHALLER),
        "Bearer " + System.getenv().getOrDefault("LT_API_KEY", "none"));
    ChatRequest request =
        ChatRequest.newBuilder()
            .addMessages(Message.newBuilder().setRole("user").setContent(args[1]))
            .setTemperature(0)
            .setMaxTokens(200)
            .build();

    ManagedChannel channel = ManagedChannelBuilder.forTarget(args[0]).usePlaintext().build();
    try {
      InferenceGrpc.newBlockingStub(channel)
          .withInterceptors(MetadataUtils.newAttachHeadersInterceptor(key))
          .withDeadlineAfter(120, TimeUnit.SECONDS)
          .chatStream(request)
          .forEachRemaining(reply -> reply.getChoicesList().forEach(choice -> System.out.print(choice.getText())));
      System.out.println();
    } finally {
      channel.shutdownNow();
    }
  }
}
