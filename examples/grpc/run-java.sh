#!/usr/bin/env bash
# Builds Chat.java from the shipped proto and runs it:  run-java.sh 127.0.0.1:50051 "Why is the sky blue?"
# On Debian it needs: default-jdk-headless libgrpc-java libprotobuf-java libprotobuf-dev protobuf-compiler
# protobuf-compiler-grpc-java-plugin libnetty-java libperfmark-java
set -euo pipefail
here=$(dirname "$0")
build=$(mktemp -d)
trap 'rm -r "$build"' EXIT

shopt -s nullglob
jars=$(printf '%s:' /usr/share/java/{grpc-{api,context,core,netty,protobuf,protobuf-lite,stub},protobuf,guava}.jar \
    /usr/share/java/{netty-*,perfmark*,geronimo-annotation-1.3-spec,jsr305}.jar)
protoc -I "$here/../../ltserve/proto" --plugin=protoc-gen-grpc="$(command -v grpc_java_plugin)" \
    --java_out="$build" --grpc_out="$build" ltserve.proto
javac -nowarn -cp "$jars" -d "$build" "$build"/ltserve/v1/*.java "$here/Chat.java"
java -Dfile.encoding=UTF-8 -Dstdout.encoding=UTF-8 -cp "$jars$build" Chat "$@"
