package listener

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

func limited(edit func(*Limits)) Limits {
	limits := LimitsFor(1)
	limits.Silence = time.Hour
	edit(&limits)
	return limits
}

func wantClosed(t *testing.T, conn net.Conn) {
	t.Helper()
	if _, err := io.Copy(io.Discard, conn); errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatal("the rank kept the connection open")
	}
}

func TestAFullRoomStillAdmitsLinks(t *testing.T) {
	h, _ := serve(t, Options{Limits: limited(func(l *Limits) { l.Strangers = 4 })})
	old := dial(t, h.Addr(), nil)
	hello(t, old, "right")
	var silent []net.Conn
	for range 20 {
		conn := dialRaw(t, h.Addr())
		_, err := conn.Read(make([]byte, 1)) // the rank's settings: it has been admitted
		must(t, err)
		silent = append(silent, conn)
	}
	for _, conn := range silent[:16] {
		wantClosed(t, conn)
	}
	fresh := dial(t, h.Addr(), nil)
	hello(t, fresh, "right")
	must(t, sendChunk(t, fresh, 1))
	must(t, sendChunk(t, old, 1))
}

func TestAFloodDisplacesOnlyItself(t *testing.T) {
	quiet, noisy := netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")
	a := &accessControl{strangers: []*caller{{host: quiet}, {host: noisy}, {host: noisy}}}
	if a.victim() != a.strangers[1] {
		t.Error("the victim is not the noisy host's oldest connection")
	}
}

func TestSilence(t *testing.T) {
	h, _ := serve(t, Options{MetricsListen: "127.0.0.1:0", Limits: limited(func(l *Limits) { l.Silence = time.Second })})
	link, watcher, idle := dial(t, h.Addr(), nil), dial(t, h.Addr(), nil), dial(t, h.Addr(), nil)
	hello(t, link, "right")
	watch, err := grpc_health_v1.NewHealthClient(watcher).Watch(t.Context(), new(grpc_health_v1.HealthCheckRequest))
	must(t, err)
	_, err = watch.Recv()
	must(t, err)
	hello(t, idle, "wrong")

	for _, conn := range []net.Conn{dialRaw(t, h.Addr()), dialRaw(t, h.Addrs()["METRICS_LISTEN"])} {
		wantClosed(t, conn)
	}
	idle.WaitForStateChange(t.Context(), connectivity.Ready)
	must(t, sendChunk(t, link, 1))
	h.SetReady(true)
	_, err = watch.Recv()
	must(t, err)
}

func TestStreamsAndBytes(t *testing.T) {
	h, log := serve(t, Options{Limits: limited(func(l *Limits) { l.Streams = 2 })})
	conn := dial(t, h.Addr(), nil)
	hello(t, conn, "wrong")
	hello(t, conn, "wrong")
	wantCode(t, "third stream", call(t.Context(), conn, check, nil), codes.ResourceExhausted)

	wantCode(t, "stranger's megabyte", call(t.Context(), dial(t, h.Addr(), nil), inspect, make([]byte, 1<<20)), codes.Unavailable)
	if !strings.Contains(log.String(), "reason=bytes") {
		t.Errorf("the log has %s", log)
	}
	wantCode(t, "driver's large message", call(t.Context(), dial(t, h.Addr(), nil), drive, make([]byte, maxMessageBytes)), codes.ResourceExhausted)
}

func TestUnreadReplies(t *testing.T) {
	h, _ := serve(t, Options{Limits: limited(func(l *Limits) { l.Unread = 64 << 10 })})
	conn := dial(t, h.Addr(), nil)
	stream, err := conn.NewStream(t.Context(), &grpc.StreamDesc{ServerStreams: true}, inspect)
	must(t, err)
	must(t, stream.SendMsg(wrapperspb.Bytes([]byte("much"))))
	_, err = stream.Header()
	must(t, err)
	wantCode(t, "a call behind an unread megabyte", call(t.Context(), conn, check, nil), codes.Unavailable)

	reader := dial(t, h.Addr(), nil)
	for range 3 {
		must(t, call(t.Context(), reader, inspect, []byte("much")))
	}
}

func TestCloseDoesNotWaitForSilentConnections(t *testing.T) {
	h, _ := serve(t, Options{Limits: limited(func(*Limits) {})})
	conn := dialRaw(t, h.Addr())
	_, err := conn.Read(make([]byte, 1))
	must(t, err)
	h.Close()
	wantClosed(t, conn)
}
