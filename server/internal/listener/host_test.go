package listener

import (
	"io"
	"log/slog"
	"net"
	"net/http"
	"path/filepath"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health/grpc_health_v1"

	"github.com/rankmesh/rankmesh/internal/testing/certtest"
)

func TestLivenessIsApartFromReadiness(t *testing.T) {
	h, _ := serve(t, Options{})
	health := grpc_health_v1.NewHealthClient(dial(t, h.Addr(), nil))
	for _, ready := range []bool{false, true} {
		for name, want := range map[string]bool{Liveness: true, Readiness: ready, "": ready} {
			reply, err := health.Check(t.Context(), &grpc_health_v1.HealthCheckRequest{Service: name})
			if err != nil || (reply.GetStatus() == grpc_health_v1.HealthCheckResponse_SERVING) != want {
				t.Errorf("ready=%v: %q is %v, %v", ready, name, reply, err)
			}
		}
		h.SetReady(true)
	}
}

func TestAddressInUse(t *testing.T) {
	socket := filepath.Join(t.TempDir(), "s")
	stale, err := net.ListenUnix("unix", &net.UnixAddr{Name: socket})
	must(t, err)
	stale.SetUnlinkOnClose(false)
	must(t, stale.Close())
	h, _ := serve(t, Options{Socket: socket})

	const free = "127.0.0.1:0"
	for cause, opts := range map[string]Options{
		"RANKMESH_LISTEN=":         {Listen: h.Addr().String()},
		"RANKMESH_METRICS_LISTEN=": {Listen: free, MetricsListen: h.Addr().String()},
		"choose another":           {Listen: free, Socket: socket},
		"no socket":                {Listen: free, Socket: certtest.File(t, "precious")},
	} {
		opts.Logger = slog.New(slog.DiscardHandler)
		if _, err := Listen(opts); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("got %v, want %q", err, cause)
		}
	}
	must(t, call(t.Context(), dial(t, h.Addrs()["SOCKET"], nil), drive, nil))
}

func TestPanicStaysInTheLog(t *testing.T) {
	h, log := serve(t, Options{})
	conn := dial(t, h.Addr(), nil)
	err := call(t.Context(), conn, drive, []byte("panic"))
	wantCode(t, "panic", err, codes.Internal)
	if strings.Contains(err.Error(), "private detail") || !strings.Contains(log.String(), "private detail") {
		t.Errorf("the caller got %v and the log %s", err, log)
	}
	must(t, call(t.Context(), conn, drive, nil))
}

func TestMetrics(t *testing.T) {
	users := prometheus.NewRegistry()
	h, _ := serve(t, Options{MetricsListen: "127.0.0.1:0", Registerer: users})
	conn := dial(t, h.Addr(), nil)
	wantCode(t, "chunk", sendChunk(t, conn, 1), codes.Unauthenticated)
	hello(t, conn, "right")
	must(t, sendChunk(t, conn, 1))
	must(t, call(t.Context(), conn, check, nil))

	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+h.Addrs()["METRICS_LISTEN"].String()+"/metrics", nil)
	must(t, err)
	request.Close = true
	reply, err := http.DefaultClient.Do(request)
	must(t, err)
	defer reply.Body.Close()
	page, err := io.ReadAll(reply.Body)
	must(t, err)
	for part, want := range map[string]bool{`grpc_method="Check"`: true, `rankmesh_refusals_total{reason="access"} 1`: true, "PeerService": false} {
		if strings.Contains(string(page), part) != want {
			t.Errorf("has %q: %v\n%s", part, !want, page)
		}
	}

	for _, open := range []bool{true, false} {
		if families, err := users.Gather(); err != nil || (len(families) > 0) != open {
			t.Errorf("open=%v: the user's registry has %d families, %v", open, len(families), err)
		}
		h.Close()
	}
}
