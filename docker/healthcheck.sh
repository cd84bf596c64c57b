#!/bin/sh
# Succeeds if the standard gRPC health service at $HEALTH_ADDRESS answers SERVING. That service needs no token.
#
# curl makes the call because it starts at once, and because it can accept a certificate that was issued for the
# host's public name, which grpcio cannot. Nothing secret is sent, so an unverified peer costs nothing.
address=${HEALTH_ADDRESS:-127.0.0.1:50051}
serving=00000000020801 # An uncompressed frame of two bytes: field 1 is 1.

for scheme in http https; do
    reply=$(
        printf '\0\0\0\0\0' |
            curl --silent --max-time 5 --noproxy '*' --http2-prior-knowledge --insecure \
                --header 'content-type: application/grpc' --header 'te: trailers' --data-binary @- \
                "$scheme://$address/grpc.health.v1.Health/Check" |
            od -An -tx1 | tr -d ' \n'
    )
    case $reply in
    "") ;;
    "$serving") echo SERVING && exit 0 ;;
    *) echo NOT_SERVING && exit 1 ;;
    esac
done
echo "no answer from $address"
exit 1
